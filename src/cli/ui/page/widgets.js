// The small parts that several pages share.

import { html, svg } from './dom.js';
import { amendQuery, currentRoute, hrefOf } from './route.js';

/** @import { Child } from './dom.js' */
/** @import { Item, Kind, Link, Problem, State } from './api.js' */

/** @type {Record<Kind, { one: string, many: string, first: string }>} */
export const KINDS = {
  person: { one: 'Person', many: 'People', first: 'kubectl vpc invite NETWORK' },
  machine: { one: 'Machine', many: 'Machines', first: 'kubectl vpc join NETWORK' },
  device: { one: 'Device', many: 'Devices', first: 'kubectl vpc device add NAME --network NETWORK' },
  service: { one: 'Service', many: 'Services', first: 'kubectl explain vpcservice.spec' },
  router: { one: 'Router', many: 'Routers', first: 'kubectl vpc join NETWORK --route 10.1.0.0/24' },
  proxy: { one: 'Proxy', many: 'Proxies', first: 'kubectl explain proxy.spec' },
  policy: { one: 'Policy', many: 'Policies', first: 'kubectl explain vpcpolicy.spec' },
  relay: { one: 'Relay', many: 'Relays', first: 'kubectl vpc doctor' },
};

const ICONS = {
  person: 'M8 7.5a2.6 2.6 0 1 0 0-5.2 2.6 2.6 0 0 0 0 5.2zM3 14c0-2.6 2.2-4.2 5-4.2s5 1.6 5 4.2',
  machine: 'M2.5 2.5h11v4.5h-11zM2.5 9h11v4.5h-11zM5 4.75h.01M5 11.25h.01',
  device: 'M4.5 1.5h7v13h-7zM7.3 12.3h1.4',
  service: 'M8 1.5l5.6 3.2v6.6L8 14.5l-5.6-3.2V4.7zM2.4 4.7L8 8l5.6-3.3M8 8v6.5',
  router: 'M1.5 8h4l3-4.5h6M5.5 8l3 4.5h6M12.5 1.5l2 2-2 2M12.5 10.5l2 2-2 2',
  proxy: 'M3.5 7h9v7h-9zM5.5 7V4.5a2.5 2.5 0 0 1 5 0V7',
  policy: 'M8 1.5l5.5 2v4.2c0 3.2-2.2 5.6-5.5 6.8-3.3-1.2-5.5-3.6-5.5-6.8V3.5zM5.7 8l1.7 1.7 3-3.2',
  relay: 'M8 8h.01M5.2 5.2a4 4 0 0 0 0 5.6M10.8 5.2a4 4 0 0 1 0 5.6M3 3a7 7 0 0 0 0 10M13 3a7 7 0 0 1 0 10',
  map: 'M1.5 2.5h4v3h-4zM1.5 10.5h4v3h-4zM10.5 6.5h4v3h-4zM5.5 4c3 0 2 4 5 4M5.5 12c3 0 2-4 5-4',
  flows: 'M2 5h11M10.5 2.5L13 5l-2.5 2.5M14 11H3M5.5 8.5L3 11l2.5 2.5',
  reach: 'M8 14.5a6.5 6.5 0 1 0 0-13 6.5 6.5 0 0 0 0 13zM6.2 6.3a1.85 1.85 0 1 1 2.7 1.7c-.6.3-.9.7-.9 1.3M8 11.5h.01',
  health: 'M1.5 8.5h3l2-5.5 3 10 2-4.5h3',
  search: 'M7 12A5 5 0 1 0 7 2a5 5 0 0 0 0 10zM10.7 10.7L14 14',
  denied: 'M8 14.5a6.5 6.5 0 1 0 0-13 6.5 6.5 0 0 0 0 13zM3.4 3.4l9.2 9.2',
};

/** @typedef {keyof typeof ICONS} Icon */

/** @param {Icon} name */
export function icon(name) {
  return svg('svg', { class: 'icon', viewBox: '0 0 16 16', 'aria-hidden': 'true' }, svg('path', { d: ICONS[name] }));
}

/**
 * @param {State | 'allowed' | 'denied'} state
 * @param {string} text
 */
export function badge(state, text = state[0].toUpperCase() + state.slice(1)) {
  return html('span', { class: `badge ${state}` }, text);
}

/**
 * @param {string} name
 * @param {Link | null} link
 */
export function linkTo(name, link) {
  const text = html('bdi', {}, name);
  return link ? html('a', { href: hrefOf('item', { kind: link.kind, id: link.id }) }, text) : text;
}

/** @param {Item} item */
export function nameWithIcon(item) {
  return html('span', { class: 'named', title: KINDS[item.kind].one }, icon(item.kind), linkTo(item.name, item));
}

/** @param {Record<string, string>} labels */
export function chips(labels = {}) {
  const chip = (/** @type {string} */ q) => html('a', { class: 'chip', href: hrefOf('list', { q }) }, q);
  return html('span', { class: 'chips' }, Object.entries(labels).map(([key, value]) => chip(`${key}=${value}`)));
}

/**
 * Shows the commands of a report's sentence, which stand between backticks, as code.
 * @param {string} text
 */
export function prose(text) {
  return text.split('`').map((part, place) => (place % 2 ? html('code', {}, part) : part));
}

/** @param {Problem[]} problems */
export function problemList(problems) {
  const line = (/** @type {Problem} */ it) => html('li', {}, html('strong', {}, it.reason), ' ', prose(it.message));
  return problems.length > 0 && html('ul', { class: 'problems' }, problems.map(line));
}

/**
 * @param {string} title
 * @param {Child} summary
 * @param {Child[]} controls
 */
export function heading(title, summary, ...controls) {
  const text = html('div', {}, html('h1', {}, html('bdi', {}, title)), html('p', { class: 'muted' }, summary));
  return html('header', { class: 'heading' }, text, html('div', { class: 'controls' }, ...controls));
}

/**
 * @param {Child} title
 * @param {Child[]} children
 */
export function card(title, ...children) {
  return html('section', { class: 'card' }, title && html('h2', {}, title), ...children);
}

/**
 * @param {string} title
 * @param {Child} advice
 * @param {string | null} command
 */
export function notice(title, advice, command = null) {
  const parts = [html('h2', {}, title), html('p', { class: 'muted' }, advice), command && copyable(command)];
  return html('div', { class: 'notice' }, parts);
}

/** @param {string} text */
export function copyable(text) {
  const block = html('pre', {}, text);
  const copy = async () => {
    getSelection()?.selectAllChildren(block);
    button.textContent = await navigator.clipboard.writeText(text).then(() => 'Copied', () => 'Selected');
  };
  const button = html('button', { class: 'button', 'data-key': 'copy', 'aria-live': 'polite', click: copy }, 'Copy');
  return html('div', { class: 'copyable' }, block, button);
}

/**
 * @param {string[]} titles
 * @param {Child[][]} rows
 */
export function table(titles, rows) {
  const head = html('thead', {}, html('tr', {}, titles.map((title) => html('th', { scope: 'col' }, title))));
  const body = rows.map((cells) => html('tr', {}, cells.map((cell) => html('td', {}, cell))));
  return html('div', { class: 'scrolls' }, html('table', {}, head, html('tbody', {}, body)));
}

/**
 * Returns a box that keeps its text in the query.
 * @param {string} name
 * @param {string} label
 */
export function searchBox(name, label) {
  const attributes = { type: 'search', name, placeholder: label, 'aria-label': label, spellcheck: 'false' };
  const box = html('input', { ...attributes, input: () => amendQuery({ [name]: box.value }) });
  box.value = currentRoute().query[name] ?? '';
  return box;
}

/**
 * @param {number} number
 * @param {string} one
 */
export function count(number, one, many = `${one}s`) {
  return `${number.toLocaleString('en')} ${number === 1 ? one : many}`;
}

/** @param {number} bytes */
export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return `${(bytes / 1024 ** power).toFixed(power && 1)} ${['B', 'KiB', 'MiB', 'GiB', 'TiB'][power]}`;
}

/** @param {string} timestamp */
export function time(timestamp) {
  const date = new Date(timestamp);
  const isToday = date.toDateString() === new Date().toDateString();
  return html('time', { datetime: timestamp, title: timestamp }, isToday ? date.toLocaleTimeString() : date.toLocaleString());
}
