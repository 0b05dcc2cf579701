// Whatever is unhealthy, with the causes and cures that `kubectl vpc status`, `why` and `doctor` give.

import { ask } from './api.js';
import { html, update } from './dom.js';
import { hrefOf } from './route.js';
import { badge, card, count, heading, nameWithIcon, notice, problemList, prose, time } from './widgets.js';

/** @import { Check, Health, Item, Network, Overview, Problem, View } from './api.js' */
/** @typedef {Health & { member: string }} Candidate */
/**
 * @typedef {object} Why
 * @property {string | null} selector
 * @property {string | null} serviceRef
 * @property {string[]} endpoints
 * @property {Record<string, string[]>} closedPorts
 * @property {Candidate[]} gateways
 * @property {Candidate[]} nearMisses
 */

const MAX_CANDIDATES = 5;
const MAX_EXPLAINED = 5;
const STATES = /** @type {const} */ ({ passed: 'ready', warning: 'warning', failed: 'failing' });

/** @param {Network} network */
export function networkProblems({ entry }) {
  const others = [entry.devicesProblem ?? [], entry.unreadable.map((object) => `this release cannot read ${object}`)].flat();
  return [...entry.manager.problems, ...entry.problems, ...others.map((message) => ({ reason: 'Incomplete', message }))];
}

/** @param {Network} network */
export function unhealthyCount(network) {
  return Object.values(network.counts).reduce((sum, [, unhealthy]) => sum + unhealthy, 0);
}

/**
 * The doctor's checks of resources repeat the items' problems, and so are neither counted nor shown.
 * @param {Overview & { network: Network }} overview
 */
export function troubleCount({ network, checkup }) {
  const failed = checkup?.checks.filter((check) => check.outcome === 'failed' && check.topic !== 'resources') ?? [];
  return unhealthyCount(network) + networkProblems(network).length + failed.length;
}

/** @returns {View} */
export function healthView() {
  const [items, checks] = [html('div'), html('div')];
  const again = html('button', { class: 'button', click: () => ask('checkup').finally(() => dispatchEvent(new Event('refresh'))) }, 'Check again');
  return {
    title: 'Health',
    content: [heading('Health', 'What needs attention, why, and what to do about it.', again), items, checks],
    async refresh({ network, checkup }) {
      const services = network.unhealthy.filter((item) => item.kind === 'service').slice(0, MAX_EXPLAINED);
      /** @type {Why[]} */
      const reports = await Promise.all(services.map((service) => ask('why', { service: service.id })));
      const [problems, rest] = [networkProblems(network), unhealthyCount(network) - network.unhealthy.length];
      update(items, [problems, network.unhealthy, reports, rest], () => {
        if (problems.length + network.unhealthy.length === 0) return card(null, notice('Everything in this network is ready', 'No member, service, policy or relay reports a problem.'));
        const line = (/** @type {Item} */ item) => {
          const report = reports[services.indexOf(item)];
          return finding(badge(item.state), nameWithIcon(item), problemList(item.entry.problems), report && causesOf(report));
        };
        return card(
          'Needs attention',
          problems.length > 0 && finding(badge(network.entry.ready ? 'warning' : 'failing'), html('strong', {}, `Network ${network.entry.name}`), problemList(problems)),
          network.unhealthy.map(line),
          rest > 0 && html('p', { class: 'rest' }, html('a', { href: hrefOf('list') }, `and ${rest.toLocaleString('en')} more`)),
        );
      });
      update(checks, checkup, () => {
        if (!checkup) return card('Installation', html('p', { class: 'rest' }, prose('Running the checks of `kubectl vpc doctor`…')));
        const withOutcome = (/** @type {string} */ outcome) => checkup.checks.filter((check) => check.outcome === outcome && check.topic !== 'resources').map(checkLine);
        const title = ['Installation ', html('span', { class: 'muted' }, 'checked at ', time(checkup.time))];
        return card(title, withOutcome('failed'), withOutcome('warning'), withOutcome('passed'));
      });
    },
  };
}

/** @param {Why} report */
export function whyCard(report) {
  const { selector, serviceRef, endpoints } = report;
  const source = selector ? ['It selects ', html('code', {}, selector)] : ['It leads to the Service ', html('code', {}, serviceRef)];
  const backends = serviceRef && endpoints.length > 0 && `: ${endpoints.slice(0, 20).join(', ')}`;
  // While a service has endpoints, the members that its selector leaves out are no news.
  const isWanted = (/** @type {Candidate} */ { problems }) => !problems.some(({ reason }) => ['WrongLabel', 'MissingLabel'].includes(reason));
  const causes = causesOf(endpoints.length > 0 ? { ...report, nearMisses: report.nearMisses.filter(isWanted) } : report);
  return card('Endpoints', html('div', { class: 'padded' }, html('p', {}, source, `, and has ${count(endpoints.length, 'endpoint')}`, backends, '.'), causes));
}

/** @param {Why} report */
function causesOf({ closedPorts, gateways, nearMisses }) {
  /** @type {(name: string, messages: string[]) => Problem} */
  const about = (reason, messages) => ({ reason, message: messages.join('; ') });
  const explain = (/** @type {Candidate} */ { member, problems }) => about(member, problems.map((problem) => problem.message));
  /** @type {[string, Problem[]][]} */
  const sections = [
    ['Ports at which nothing listens', Object.entries(closedPorts).map(([name, messages]) => about(name, messages))],
    ['Gateways that are not ready', gateways.filter((gateway) => !gateway.ready).map(explain)],
    ['Members that come nearest to being endpoints', nearMisses.map(explain)],
  ];
  const shown = sections.filter(([, causes]) => causes.length > 0);
  return shown.flatMap(([title, causes]) => [html('h3', {}, title), problemList(causes.slice(0, MAX_CANDIDATES))]);
}

/** @param {Check} check */
function checkLine({ outcome, topic, message, cure }) {
  const advice = cure && html('p', { class: 'cure' }, html('strong', {}, 'Cure'), ' ', prose(cure));
  return finding(badge(STATES[outcome], outcome[0].toUpperCase() + outcome.slice(1)), html('p', {}, html('span', { class: 'muted' }, `${topic}: `), prose(message)), advice);
}

/**
 * @param {HTMLElement} state
 * @param {import('./dom.js').Child[]} children
 */
function finding(state, ...children) {
  return html('div', { class: 'finding' }, html('div', {}, state), html('div', {}, ...children));
}
