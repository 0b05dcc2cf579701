// The page of one person, machine, device, service, router, Proxy, policy or relay.

import { Refusal, ask } from './api.js';
import { html, update } from './dom.js';
import { flowTable } from './flows.js';
import { whyCard } from './health.js';
import { itemTable } from './list.js';
import { currentRoute, hrefOf } from './route.js';
import { KINDS, badge, card, chips, copyable, heading, notice, problemList, size, time } from './widgets.js';

/** @import { Item, View } from './api.js' */
/** @import { Child } from './dom.js' */
/**
 * @typedef {object} Page
 * @property {Item} item
 * @property {{ kind: string, issuer: string } | null} identity
 * @property {{ title: string, total: number, items: Item[] }[]} related
 * @property {string | null} spec
 */

const FLOWS_SHOWN = 15;
/** The fields of `kubectl vpc status` that are shown, with their titles. */
const FACTS = {
  rule: 'Allows',
  dnsName: 'DNS name',
  names: 'Names',
  addresses: 'Addresses',
  vips: 'Virtual IPs',
  ports: 'Ports',
  endpointCount: 'Endpoints',
  replicas: 'Envoys',
  members: 'Members',
  user: 'User',
  node: 'Kubernetes node',
  routes: 'Routes',
  domains: 'Routed names',
  exitNode: 'Exit node',
  relays: 'Relays',
  lastHandshake: 'Last handshake',
  sentBytes: 'Sent',
  receivedBytes: 'Received',
  expiresAt: 'Expires',
};

/** @returns {View} */
export function itemView() {
  const { query } = currentRoute();
  const [top, why, related, flows] = [html('div'), html('div'), html('div'), html('div')];
  return {
    title: 'Details',
    content: [top, why, related, flows],
    async refresh({ network }) {
      /** @type {Page | Refusal} */
      const page = await ask('item', query).catch(Refusal.ofInput);
      const found = page instanceof Refusal ? null : page;
      update(top, found ? [found.item, found.identity, found.spec] : null, () =>
        page instanceof Refusal ? notice('It is not here now', page.message) : summaryOf(page),
      );
      if (found) document.title = `${found.item.name} · vpc-operator`;
      const report = found?.item.kind === 'service' ? await ask('why', { service: query.id }) : null;
      update(why, report, () => report && whyCard(report));
      update(related, found?.related ?? null, () =>
        found?.related.map(({ title, total, items }) =>
          card(title, itemTable(items), total > items.length && html('p', { class: 'rest' }, `and ${(total - items.length).toLocaleString('en')} more`)),
        ),
      );
      // A member that has left still has its flows.
      const filter = { kind: query.kind, of: query.id };
      /** @type {import('./flows.js').Table | null} */
      const recent = network.hasFlowLogs && query.kind !== 'relay' ? await ask('flows', filter) : null;
      const rows = recent?.rows.slice(0, FLOWS_SHOWN) ?? [];
      const all = html('p', { class: 'rest' }, html('a', { href: hrefOf('flows', filter) }, 'All of its flows'));
      update(flows, rows, () => rows.length > 0 && card('Recent flows', flowTable(rows), all));
    },
  };
}

/** @param {Page} page */
function summaryOf({ item, identity, spec }) {
  const { kind, name, state, entry } = item;
  const address = [entry.addresses ?? []].flat().map(String).at(-1);
  const port = String([entry.ports ?? []].flat()[0] ?? '').replace('/TCP', '');
  const asks = (/** @type {string} */ text, /** @type {Record<string, string | undefined>} */ query) =>
    html('a', { class: 'button', href: hrefOf('reach', query) }, text);
  const isMember = ['machine', 'router', 'device'].includes(kind);
  const controls = [
    isMember && asks('Check access from it', { from: address }),
    (isMember || kind === 'service') && asks('Check access to it', { to: isMember ? address : name, port }),
  ];
  /** @type {[string, Child][]} */
  const facts = Object.entries(FACTS).map(([field, title]) => [title, valueOf(field, entry[field])]);
  facts.push(['Credential', identity && `${identity.kind} ${identity.issuer ?? ''}`]);
  facts.push(['Labels', Object.keys(entry.labels ?? {}).length > 0 && chips(entry.labels)]);
  const shown = facts.filter(([, value]) => value).map(([title, value]) => html('div', {}, html('dt', {}, title), html('dd', {}, value)));
  return [
    heading(name, [KINDS[kind].one, ' ', badge(state)], controls),
    entry.problems.length > 0 && html('section', { class: `card trouble ${state}` }, problemList(entry.problems)),
    shown.length > 0 && card(null, html('dl', {}, shown)),
    spec && card('Spec', copyable(spec)),
  ];
}

/**
 * @param {string} field
 * @param {unknown} value
 * @returns {Child}
 */
function valueOf(field, value) {
  const values = [value ?? []].flat().map(String);
  if (values.length === 0) return null;
  if (field.endsWith('Bytes')) return size(Number(value));
  if (['lastHandshake', 'expiresAt'].includes(field)) return time(values[0]);
  const link = (/** @type {string} */ id) => html('a', { href: hrefOf('item', { kind: 'relay', id }) }, id);
  return values.map((text) => html('div', {}, field === 'relays' ? link(text) : html('bdi', {}, text)));
}
