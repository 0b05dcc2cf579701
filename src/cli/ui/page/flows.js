// The live table of flows and denials, and the policy that would allow a denial.

import { Refusal, ask } from './api.js';
import { html, update } from './dom.js';
import { amendQuery, currentRoute, hrefOf } from './route.js';
import { badge, card, copyable, count, heading, linkTo, notice, prose, searchBox, size, table, time } from './widgets.js';

/** @import { Link, View } from './api.js' */
/** @typedef {{ name: string, link: Link | null }} Party */
/**
 * @typedef {object} Flow
 * @property {'allowed' | 'denied'} verdict
 * @property {string} phase
 * @property {string[]} policies
 * @property {string[]} services
 * @property {{ address?: string }} from
 * @property {{ sent: number, received: number }} bytes
 * @property {string} started
 * @property {boolean} verified
 */
/** @typedef {{ number: number, from: Party, to: Party, via: Party[], port: string, flow: Flow }} Row */
/** @typedef {{ rows: Row[], total: number, gaps: [string, string][], problems: string[], since: string | null, commandToEnable: string | null }} Table */

const VERDICTS = [['', 'All'], ['allowed', 'Allowed'], ['denied', 'Denied']];

/** @returns {View} */
export function flowsView() {
  const [summary, verdicts, results] = [html('span'), html('div', { class: 'segments', role: 'group', 'aria-label': 'Verdict' }), html('div')];
  /** @type {string | null} The table stands still until the URL is no longer this. */
  let pausedAt = null;
  const togglePause = () => {
    pausedAt = pausedAt ? null : location.hash;
    pause.textContent = pausedAt ? 'Resume' : 'Pause';
  };
  const pause = html('button', { class: 'button', click: togglePause }, 'Pause');
  const filters = html('div', { class: 'filters' }, verdicts, searchBox('q', 'Any word'), searchBox('from', 'From: user, pod, key=value'), searchBox('to', 'To: service, host, :port'));
  return {
    title: 'Flows',
    content: [heading('Flows', summary, pause), filters, results],
    async refresh() {
      const { query } = currentRoute();
      update(verdicts, query.verdict ?? '', () =>
        VERDICTS.map(([verdict, text]) =>
          html('button', { 'data-key': text, 'aria-pressed': String(verdict === (query.verdict ?? '')), click: () => amendQuery({ verdict }) }, text),
        ),
      );
      if (pausedAt === location.hash) return;
      pausedAt &&= location.hash;
      /** @type {Table | Refusal} */
      const answer = await ask('flows', query).catch(Refusal.ofInput);
      if (answer instanceof Refusal) return void update(results, answer.message, () => card(null, notice('Check the filter', answer.message)));
      const { rows, total, gaps, problems, since, commandToEnable } = answer;
      const scope = query.of && [' of ', html('bdi', {}, query.of), ' (', html('a', { href: hrefOf('flows') }, 'show all'), ')'];
      const newest = rows.length < total ? `, of which the newest ${rows.length} are shown.` : ', newest first.';
      const start = since && [' Those from before ', time(since), " may be only in the relays' log."];
      update(summary, [total, rows.length, since], () => [count(total, 'recent connection'), scope, newest, start].flat());
      const isFiltered = Object.keys(query).length > 0;
      update(results, [answer, isFiltered], () => {
        const warnings = [...problems.map((text) => html('li', {}, prose(text))), ...gaps.map(([at, text]) => html('li', {}, time(at), ` ${text}`))];
        const empty = isFiltered
          ? notice('No recent flow matches', 'From and To take whole names. The relays keep only their latest events; their log has the rest.')
          : notice('No traffic yet', 'A connection shows here a few seconds after it starts.');
        return [
          commandToEnable && card(null, notice('Flow logs are off', 'Turn them on to see each connection and denial of this network.', commandToEnable)),
          warnings.length > 0 && html('section', { class: 'card trouble warning' }, html('ul', { class: 'problems' }, warnings)),
          rows.length > 0 ? card(null, flowTable(rows)) : !commandToEnable && problems.length === 0 && card(null, empty),
        ];
      });
    },
  };
}

/** @param {Row[]} rows */
export function flowTable(rows) {
  return table(['Started', 'Verdict', 'From', 'To', 'Port', 'Sent / received', 'Policy'], rows.map(cellsOf));
}

/** @param {Row} row */
function cellsOf(row) {
  const { from, to, via, port, flow } = row;
  const linked = (/** @type {Party} */ party) => linkTo(party.name, party.link);
  const listed = (/** @type {'service' | 'policy'} */ kind, /** @type {string[]} */ ids) => ids.flatMap((id, place) => [place > 0 && ', ', linkTo(id, { kind, id })]);
  const below = (/** @type {import('./dom.js').Child[]} */ ...children) => html('small', {}, ...children);
  const [hasService, isOpen] = [flow.services.length > 0, ['start', 'update'].includes(flow.phase)];
  const offer = html('button', { class: 'button small', 'data-key': `allow-${row.number}`, click: () => offerPolicy(row) }, 'Allow…');
  return [
    time(flow.started),
    [badge(flow.verdict), !flow.verified && html('small', { title: 'Only a member says so, and no relay can confirm it.' }, 'unverified')],
    [linked(from), !from.name.endsWith(flow.from.address ?? '') && below(flow.from.address)],
    [...(hasService ? listed('service', flow.services) : [linked(to)]), hasService && to.name !== 'an unknown address' && below(linked(to)), ...via.map((party) => below('via ', linked(party)))],
    html('span', { class: 'mono' }, port || 'any'),
    flow.verdict === 'allowed' && [html('span', { class: 'mono' }, `${size(flow.bytes.sent)} / ${size(flow.bytes.received)}`), isOpen && below('still open')],
    flow.verdict === 'denied' ? offer : listed('policy', flow.policies),
  ];
}

/** @param {Row} row */
async function offerPolicy({ number }) {
  /** @type {import('./dom.js').Child} */
  const content = await ask('suggestion', { row: String(number) }).then(
    (/** @type {{ manifest: string, note: string }} */ { manifest, note }) => [
      html('p', { class: 'muted' }, prose(`${note} Review it, and then pass it to \`kubectl apply -f -\`.`)),
      copyable(manifest),
    ],
    (/** @type {Error} */ error) => html('p', { class: 'sentence' }, prose(error.message)),
  );
  const close = html('form', { method: 'dialog' }, html('button', { class: 'button' }, 'Close'));
  const title = html('h2', { id: 'offer' }, 'A VPCPolicy that would allow this');
  const dialog = html('dialog', { 'aria-labelledby': 'offer', close: () => dialog.remove() }, title, content, close);
  document.body.append(dialog);
  dialog.showModal();
}
