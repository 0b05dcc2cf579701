// Asks the plugin, and describes its answers.

import { currentRoute, queryText } from './route.js';

/** @typedef {'person' | 'machine' | 'device' | 'service' | 'router' | 'proxy' | 'policy' | 'relay'} Kind */
/** @typedef {'failing' | 'warning' | 'ready' | 'offline'} State */
/** @typedef {{ kind: Kind, id: string }} Link */
/** @typedef {{ reason: string, message: string }} Problem */
/** @typedef {{ ready: boolean, problems: Problem[] }} Health */
/** @typedef {Health & { name: string, labels?: Record<string, string> } & Record<string, unknown>} Entry */
/** @typedef {Link & { name: string, state: State, entry: Entry }} Item */
/** @typedef {{ topic: string, outcome: 'passed' | 'warning' | 'failed', message: string, cure?: string }} Check */
/**
 * @typedef {object} Network
 * @property {Entry & { closed: boolean, ranges: string[], manager: Health, devicesProblem: string | null, unreadable: string[] }} entry
 * @property {Partial<Record<Kind, [total: number, unhealthy: number]>>} counts
 * @property {Item[]} unhealthy
 * @property {boolean} hasFlowLogs
 */
/**
 * @typedef {object} Overview
 * @property {string[]} networks
 * @property {Network | null} network
 * @property {{ since: string, message: string } | null} outage
 * @property {{ time: string, checks: Check[] } | null} checkup
 */
/**
 * @typedef {object} View
 * @property {string} title
 * @property {import('./dom.js').Child} content It is built once, so that typing is never interrupted.
 * @property {HTMLElement} [firstFocus]
 * @property {(overview: Overview & { network: Network }) => Promise<void>} refresh
 */

const TIMEOUT_MILLIS = 15_000;

export class Refusal extends Error {
  /**
   * @param {number} status It is 0 if there was no answer.
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }

  /**
   * Returns the refusal of what was asked, for the page to show in its place, and throws any other failure again.
   * @param {unknown} error
   */
  static ofInput(error) {
    if (error instanceof Refusal && error.status === 422) return error;
    throw error;
  }
}

/**
 * Asks about the network that is shown. The secret is kept in storage, since a cookie would also go to other ports.
 * @template T
 * @param {string} topic
 * @param {import('./route.js').Query} query
 * @returns {Promise<T>}
 */
export async function ask(topic, query = {}, token = localStorage.getItem('secret')) {
  const url = `api/${topic}${queryText({ network: currentRoute().network, ...query })}`;
  let response, answer;
  try {
    const headers = { authorization: `Bearer ${encodeURIComponent(token ?? '')}` };
    response = await fetch(url, { headers, signal: AbortSignal.timeout(TIMEOUT_MILLIS) });
    answer = await response.json();
  } catch {
    throw new Refusal(0, 'The console does not answer.');
  }
  if (!response.ok) throw new Refusal(response.status, answer.error);
  return answer;
}

/** Takes the token out of the address bar, so that a copied link holds no secret. */
export async function signIn() {
  const token = new URLSearchParams(location.search).get('token');
  if (!token) return;
  history.replaceState(null, '', `/${location.hash}`);
  /** @type {{ secret: string } | null} */
  const answer = await ask('secret', {}, token).catch(() => null);
  if (answer) localStorage.setItem('secret', answer.secret);
}
