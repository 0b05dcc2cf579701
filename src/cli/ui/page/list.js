// A searchable list of one kind of item, or of all.

import { ask } from './api.js';
import { html, update } from './dom.js';
import { amendQuery, currentRoute } from './route.js';
import { KINDS, badge, card, chips, count, heading, nameWithIcon, notice, problemList, prose, searchBox, table } from './widgets.js';

/** @import { Item, Kind, View } from './api.js' */

const MAX_SHOWN = 2000;
const SUMMARY_FIELDS = ['user', 'dnsName', 'machines', 'names', 'routes', 'domains', 'ports', 'rule'];

/** @returns {View} */
export function listView() {
  const { network, query } = currentRoute();
  const kind = Object.hasOwn(KINDS, query.kind) ? KINDS[/** @type {Kind} */ (query.kind)] : null;
  const [summary, results] = [html('span'), html('div')];
  const box = searchBox('q', 'Name, address, user or key=value');
  const title = kind?.many ?? 'Search';
  return {
    title,
    content: [heading(title, summary, box), results],
    firstFocus: kind ? undefined : box,
    async refresh() {
      const { query } = currentRoute();
      /** @type {{ total: number, items: Item[] }} */
      const { total, items } = await ask('items', query);
      const group = query.group && ` in the map's group ${query.group.replace(/^\w+:/, '') || 'of the others'}`;
      summary.textContent = `${count(total, 'result')}${group ?? ''}. Whatever is unhealthy comes first.`;
      update(results, [total, items, !query.q], () => {
        if (total === 0 && (query.q || !kind)) return notice('Nothing matches', 'Each word must occur in a name, address, user or label.');
        if (total === 0 && kind) {
          return notice(`No ${kind.many.toLowerCase()} yet`, prose('They appear here as soon as they exist. Start with:'), kind.first.replace('NETWORK', network));
        }
        const showMore = () => amendQuery({ limit: String(Math.min(MAX_SHOWN, items.length + 400)) });
        const more = items.length < MAX_SHOWN && html('button', { class: 'button', 'data-key': 'more', click: showMore }, 'Show more');
        const rest = items.length < total && html('p', { class: 'rest' }, `These are the first ${items.length.toLocaleString('en')}. `, more);
        return card(null, itemTable(items), rest);
      });
    },
  };
}

/** @param {Item[]} items */
export function itemTable(items) {
  const listOf = (/** @type {unknown} */ value) => [value ?? []].flat().map(String);
  const hasAddresses = items.some(({ entry }) => entry.addresses ?? entry.vips);
  const row = (/** @type {Item} */ item) => {
    const addresses = listOf(item.entry.addresses ?? item.entry.vips);
    const details = SUMMARY_FIELDS.flatMap((field) => listOf(item.entry[field]));
    return [
      [nameWithIcon(item), item.state !== 'offline' && problemList(item.entry.problems)],
      badge(item.state),
      ...(hasAddresses ? [html('span', { class: 'mono' }, addresses.find((address) => !address.includes('::')) ?? addresses[0])] : []),
      [details.length > 0 && html('div', { class: 'muted' }, details.slice(0, 4).map((it, place) => [place > 0 && ', ', html('bdi', {}, it)])), chips(item.entry.labels)].flat(),
    ];
  };
  return table(['Name', 'State', ...(hasAddresses ? ['Address'] : []), 'Details'], items.map(row));
}
