// "Can this reach that?", answered by the code of `kubectl vpc can-reach`.

import { Refusal, ask } from './api.js';
import { html, update } from './dom.js';
import { amendQuery, currentRoute } from './route.js';
import { card, heading, linkTo, notice, prose } from './widgets.js';

/** @import { Item, Problem, View } from './api.js' */
/**
 * @typedef {object} Verdict
 * @property {boolean} allowed
 * @property {string} from
 * @property {string} to
 * @property {string} port
 * @property {string} message
 * @property {string[]} policies
 * @property {string[]} notes
 * @property {(Problem & { policy: string })[]} nearMisses
 */

/** @returns {View} */
export function reachView() {
  const { query } = currentRoute();
  const answer = html('div', { role: 'status' });
  const from = field('from', 'From', 'A member, user, or NAMESPACE/POD', ['machine', 'device', 'router', 'person']);
  const to = field('to', 'To', 'A service, member, address or name', ['service', 'machine', 'device', 'router']);
  const port = field('port', 'Port', '443, 53/udp or icmp', []);
  const submit = (/** @type {Event} */ event) => {
    event.preventDefault();
    amendQuery({ from: from.box.value.trim(), to: to.box.value.trim(), port: port.box.value.trim() });
  };
  const form = html('form', { class: 'question', submit }, from.label, to.label, port.label, html('button', { class: 'button primary' }, 'Check'));
  return {
    title: 'Can it reach?',
    content: [heading('Can this reach that?', 'The answer follows from the policies, as the relays apply them. No packet is sent.'), card(null, form), answer],
    firstFocus: (query.from ? (query.to ? port : to) : from).box,
    async refresh() {
      const { from, to, port } = currentRoute().query;
      if (!from || !to || !port) return void update(answer, null, () => notice('Ask a question', 'The answer names the policy that decides, and stays current while you edit policies.'));
      const host = to.includes(':') && !to.startsWith('[') ? `[${to}]` : to;
      /** @type {Verdict | string} */
      const verdict = await ask('reach', { from, to: `${host}:${port}` }).catch((error) => Refusal.ofInput(error).message);
      update(answer, verdict, () => (typeof verdict === 'string' ? card(null, notice('That cannot be answered', prose(verdict))) : describe(verdict)));
    },
  };
}

/**
 * Returns a labelled box that suggests the names of these kinds.
 * @param {string} name
 * @param {string} title
 * @param {string} placeholder
 * @param {string[]} kinds
 */
function field(name, title, placeholder, kinds) {
  const options = html('datalist', { id: `${name}-options` });
  const suggest = async () => {
    /** @type {{ items: Item[] }[]} */
    const lists = await Promise.all(kinds.map((kind) => ask('items', { kind, q: box.value, limit: '8' }).catch(() => ({ items: [] }))));
    const names = lists.flatMap(({ items }) => items.map((item) => item.name));
    update(options, names, () => names.map((value) => html('option', { value })));
  };
  let timer = 0;
  const suggestSoon = () => {
    clearTimeout(timer);
    timer = window.setTimeout(suggest, 200);
  };
  const attributes = { name, placeholder, list: options.id, required: true, autocomplete: 'off', spellcheck: 'false' };
  const box = html('input', { ...attributes, input: suggestSoon, focus: suggestSoon });
  box.value = currentRoute().query[name] ?? '';
  return { box, label: html('label', { class: 'field' }, title, box, options) };
}

/** @param {Verdict} verdict */
function describe({ allowed, from, to, port, message, policies, notes, nearMisses }) {
  const policy = (/** @type {string} */ id) => linkTo(id, { kind: 'policy', id });
  const sentence = [html('bdi', {}, from), allowed ? ' can reach ' : ' cannot reach ', html('bdi', {}, to), ` on ${port}`];
  const miss = (/** @type {Problem & { policy: string }} */ it) => html('li', {}, policy(it.policy), ' ', prose(it.message));
  return html(
    'section',
    { class: `card padded verdict ${allowed ? 'allowed' : 'denied'}` },
    html('p', { class: 'headline' }, html('strong', {}, allowed ? 'Yes' : 'No'), ' ', sentence),
    [message, ...notes].map((text) => html('p', { class: 'sentence' }, prose(text))),
    policies.length > 0 && [html('h3', {}, 'Allowed by'), html('ul', { class: 'problems' }, policies.map((id) => html('li', {}, policy(id))))],
    nearMisses.length > 0 && [html('h3', {}, 'Policies that come near'), html('ul', { class: 'problems' }, nearMisses.map(miss))],
  );
}
