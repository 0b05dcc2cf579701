// The map: who may reach what by which policy, in three columns, and the traffic that takes those paths.

import { ask } from './api.js';
import { html, svg, update } from './dom.js';
import { flowTable } from './flows.js';
import { networkProblems, unhealthyCount } from './health.js';
import { amendQuery, currentRoute, hrefOf } from './route.js';
import { KINDS, card, count, heading, icon, nameWithIcon, notice, prose, size, time } from './widgets.js';

/** @import { Kind, Link, Network, State, View } from './api.js' */
/** @typedef {{ id: string, kind: Kind, title: string, count: number, unhealthy: number, state: State, item: Link | null, detail: string }} Group */
/** @typedef {{ from: string[], by: string, to: string[] }} Grant */
/** @typedef {{ from: string, by: string, to: string, connections: number, bytes: number }} Path */
/** @typedef {{ closed: boolean, groups: Group[], labels: string[], grants: Grant[], traffic: Path[], since: string | null, problem: string | null }} NetworkMap */
/** @typedef {'from' | 'by' | 'to'} Column */

const FIRST_PROBLEMS = 3;
const LATEST_FLOWS = 4;
/** @type {Record<Column | 'relay', Kind[]>} */
const ORDER = { from: ['person', 'machine', 'device', 'router'], by: ['policy'], to: ['service', 'router', 'person', 'machine', 'device'], relay: ['relay', 'proxy'] };

/** @returns {View} */
export function mapView() {
  const [summary, trouble, diagram, latest] = [html('span'), html('div'), html('div'), html('div')];
  const grouping = html('select', { change: () => amendQuery({ by: grouping.value }) });
  let drawLines = () => {};
  new ResizeObserver(() => drawLines()).observe(diagram);
  return {
    title: 'Map',
    content: [heading(currentRoute().network, summary, html('label', { class: 'inline' }, 'Group by', grouping)), trouble, diagram, latest],
    async refresh({ network }) {
      const { by = '' } = currentRoute().query;
      /** @type {NetworkMap} */
      const map = await ask('map', { by });
      const members = (/** @type {Kind[]} */ (['machine', 'router', 'device'])).reduce((sum, kind) => sum + (network.counts[kind]?.[0] ?? 0), 0);
      const rule = map.closed ? 'Denies what no policy allows' : 'Open: every member may reach every other';
      summary.textContent = [count(members, 'member'), network.entry.ranges.at(-1), rule].filter(Boolean).join(' · ');
      const labels = [...new Set(['', ...map.labels, by])];
      update(grouping, labels, () => labels.map((value) => html('option', { value, selected: value === by }, value || 'Automatic')));
      update(trouble, [network.unhealthy.slice(0, FIRST_PROBLEMS), network.counts, networkProblems(network)], () => attention(network));
      const hasChanged = update(diagram, [map, members === 0, network.hasFlowLogs], () => {
        if (members === 0 && !network.counts.service) {
          drawLines = () => {};
          return card(null, notice('Nobody has joined yet', 'Join from this machine, and the map shows it at once.', `kubectl vpc connect ${network.entry.name}`));
        }
        const drawing = draw(map, network);
        drawLines = drawing.drawLines;
        return drawing.element;
      });
      if (hasChanged) drawLines();
      /** @type {import('./flows.js').Table | null} */
      const flows = network.hasFlowLogs ? await ask('flows') : null;
      const rows = flows?.rows.slice(0, LATEST_FLOWS) ?? [];
      const all = html('a', { href: hrefOf('flows') }, 'See all');
      update(latest, rows, () => rows.length > 0 && card(['Latest flows', all], flowTable(rows)));
    },
  };
}

/** @param {Network} network */
function attention(network) {
  const lines = [
    ...networkProblems(network).map(({ reason, message }) => [html('strong', {}, reason), html('span', {}, prose(message))]),
    ...network.unhealthy.map((item) => [nameWithIcon(item), html('span', {}, prose(item.entry.problems[0]?.message ?? ''))]),
  ];
  const total = unhealthyCount(network) + networkProblems(network).length;
  const all = html('a', { href: hrefOf('health') }, total > FIRST_PROBLEMS ? `See all ${total.toLocaleString('en')}, with their cures` : 'See causes and cures');
  const shown = lines.slice(0, FIRST_PROBLEMS).map((line) => html('li', {}, line));
  return total > 0 && html('section', { class: 'card trouble warning attention', 'aria-label': 'Needs attention' }, html('ul', {}, shown), all);
}

/**
 * @param {NetworkMap} map
 * @param {Network} network
 */
function draw(map, network) {
  /** @type {Map<string, HTMLElement>} A group can be both a source and a destination, so its key has the column too. */
  const boxes = new Map();
  const routes = [...map.grants, ...map.traffic.map(({ from, by, to }) => ({ from: [from], by, to: [to] }))];
  const keysOf = (/** @type {Grant} */ { from, by, to }) => ({ from: from.map((id) => `from ${id}`), by: [`by ${by}`], to: to.map((id) => `to ${id}`) });
  const used = new Set(routes.flatMap((route) => Object.values(keysOf(route)).flat()));
  const lines = svg('svg', { class: 'lines', 'aria-hidden': 'true' });

  /** @param {string | null} key Only the paths through this box stay in full colour. */
  const highlight = (key) => {
    const [litBoxes, litLines] = [new Set([key]), new Set()];
    for (const route of routes.map(keysOf).filter((route) => key && Object.values(route).flat().includes(key))) {
      const [from, to] = [route.from, route.to].map((side) => (key && side.includes(key) ? [key] : side));
      [...from, ...route.by, ...to].forEach((one) => litBoxes.add(one));
      [...from, ...to].forEach((end) => litLines.add(`${end}\n${route.by[0]}`));
    }
    boxes.forEach((box, own) => box.classList.toggle('dimmed', key !== null && !litBoxes.has(own)));
    for (const line of lines.children) line.classList.toggle('dimmed', key !== null && !litLines.has(line.getAttribute('data-ends')));
  };

  /** @type {(column: Column | 'relay', id: string, href: string, style: string, ...children: import('./dom.js').Child[]) => HTMLElement} */
  const box = (column, id, href, style, ...children) => {
    const key = `${column} ${id}`;
    const [enter, leave] = [() => column !== 'relay' && highlight(key), () => highlight(null)];
    const element = html('a', { class: `box ${style}`, href, 'data-key': key, pointerenter: enter, focus: enter, pointerleave: leave, blur: leave }, ...children);
    boxes.set(key, element);
    return element;
  };
  const text = (/** @type {string} */ title, /** @type {string} */ detail) =>
    html('span', { class: 'text', title: `${title}\n${detail}` }, html('bdi', {}, title), detail && html('small', {}, detail));
  const trafficBy = (/** @type {string} */ id) => {
    const paths = map.traffic.filter((path) => path.by === id);
    const [connections, bytes] = [paths.reduce((sum, path) => sum + path.connections, 0), paths.reduce((sum, path) => sum + path.bytes, 0)];
    if (id === 'denied') return count(connections, 'attempt');
    return connections ? `${count(connections, 'connection')} · ${size(bytes)}` : network.hasFlowLogs && !map.problem ? 'no recent traffic' : '';
  };
  const groupBox = (/** @type {Column | 'relay'} */ column, /** @type {Group} */ group) => {
    const { id, kind, item, state, unhealthy } = group;
    const href = item ? hrefOf('item', { kind, id: item.id }) : hrefOf('list', { kind, group: id, by: currentRoute().query.by });
    const amount = count(group.count, KINDS[kind].one.toLowerCase(), KINDS[kind].many.toLowerCase());
    const detail = kind === 'policy' ? [!item && amount, trafficBy(id)].filter(Boolean).join(' · ') || group.detail : item ? group.detail : amount;
    const mark = unhealthy > 0 && html('span', { class: 'alert', title: `${unhealthy} need attention` }, item ? '!' : unhealthy);
    return box(column, id, href, `${state} ${item ? '' : 'stack'}`, icon(kind), text(group.title, state === 'offline' ? `${detail} · offline` : detail), mark);
  };
  // A box stands level with its policies, so that few lines cross. Traffic has no say, or boxes would jump about.
  const sources = ORDER.from.flatMap((kind) => map.groups.filter((group) => group.kind === kind).map((group) => group.id));
  const firstSource = (/** @type {string} */ id) =>
    Math.min(sources.length, ...map.grants.filter(({ by }) => by === id).flatMap(({ from }) => from.map((source) => sources.indexOf(source))));
  const policies = map.groups.filter((group) => group.kind === 'policy').map((group) => group.id).sort((a, b) => firstSource(a) - firstSource(b));
  const levelOf = (/** @type {Column | 'relay'} */ column, /** @type {Group} */ { id }) => {
    if (column === 'by') return policies.indexOf(id);
    const levels = map.grants.filter((grant) => column !== 'relay' && grant[column].includes(id)).map(({ by }) => policies.indexOf(by));
    return levels.length > 0 ? levels.reduce((sum, level) => sum + level) / levels.length : policies.length;
  };
  const sections = (/** @type {Column | 'relay'} */ column, /** @type {Kind[]} */ always) =>
    ORDER[column].map((kind) => {
      const groups = map.groups.filter((group) => group.kind === kind && (always.includes(kind) || used.has(`${column} ${group.id}`)));
      groups.sort((a, b) => levelOf(column, a) - levelOf(column, b));
      return groups.length > 0 && html('div', { class: 'section' }, kind !== 'policy' && html('h3', {}, KINDS[kind].many), groups.map((group) => groupBox(column, group)));
    });
  const others = (/** @type {Column} */ column) =>
    [['former', 'Former members', 'have left since'], ['outside', 'Unknown', 'no member is there']].map(
      ([id, title, detail]) => used.has(`${column} ${id}`) && box(column, id, hrefOf('flows'), 'offline', icon('machine'), text(title, detail)),
    );
  const open = (used.has('by open') || !map.closed) && box('by', 'open', hrefOf('flows', { verdict: 'allowed' }), '', icon('flows'), text(map.closed ? 'Allowed earlier' : 'Everything is allowed', trafficBy('open')));
  const denied = used.has('by denied') && box('by', 'denied', hrefOf('flows', { verdict: 'denied' }), 'failing', icon('denied'), text('Denied', trafficBy('denied')));
  const noPolicy = map.closed && !network.counts.policy && html('p', { class: 'muted' }, 'There is no VPCPolicy, so nobody may reach anything.');
  const column = (/** @type {string} */ title, /** @type {import('./dom.js').Child[]} */ ...children) =>
    html('div', { class: 'column' }, html('h2', {}, title), html('div', { class: 'boxes' }, ...children));
  const columns = html(
    'div',
    { class: 'columns' },
    lines,
    column('Who', sections('from', ['person', 'machine', 'device']), others('from')),
    column('Policy', sections('by', ['policy']), open, noPolicy, denied),
    column('What', sections('to', ['service', 'router']), others('to')),
  );
  const key = (/** @type {string} */ style, /** @type {import('./dom.js').Child} */ title) => html('span', { class: `key ${style}` }, title);
  const legend = html(
    'p',
    { class: 'legend' },
    key('grant', 'May reach'),
    network.hasFlowLogs ? [key('traffic', map.since ? ['Traffic since ', time(map.since)] : 'Traffic, last 15 minutes'), key('denied', 'Denied')] : html('a', { href: hrefOf('flows') }, 'Turn flow logs on to see traffic'),
  );
  const footer = html('div', { class: 'underlay' }, sections('relay', ORDER.relay), legend);
  const unread = network.hasFlowLogs && map.problem && html('p', { class: 'underlay muted' }, html('span', {}, 'Traffic is missing: ', prose(map.problem)));
  return { element: html('section', { class: 'card map' }, html('div', { class: 'scrolls' }, columns), footer, unread), drawLines: () => connect(map, boxes, lines) };
}

/**
 * Draws one line between each box and its policy's, as wide as the number of connections warrants.
 * @param {NetworkMap} map
 * @param {Map<string, HTMLElement>} boxes
 * @param {Element} lines
 */
function connect({ grants, traffic }, boxes, lines) {
  /** @type {Map<string, number>} */
  const connections = new Map();
  /** @type {(end: string, by: string, more: number) => void} */
  const add = (end, by, more) => void connections.set(`${end}\nby ${by}`, (connections.get(`${end}\nby ${by}`) ?? 0) + more);
  for (const { from, by, to } of grants) [...from.map((id) => `from ${id}`), ...to.map((id) => `to ${id}`)].forEach((end) => add(end, by, 0));
  for (const path of traffic) [`from ${path.from}`, `to ${path.to}`].forEach((end) => add(end, path.by, path.connections));
  const origin = lines.getBoundingClientRect();
  const paths = [...connections].sort((a, b) => a[1] - b[1]).flatMap(([ends, number]) => {
    const [left, right] = ends.split('\n').flatMap((key) => boxes.get(key)?.getBoundingClientRect() ?? []).sort((a, b) => a.x - b.x);
    if (!right) return [];
    const [x1, x2] = [left.right - origin.x, right.left - origin.x];
    const [y1, y2] = [left, right].map((rectangle) => rectangle.y + rectangle.height / 2 - origin.y);
    const style = ends.endsWith('\nby denied') ? 'denied' : number > 0 ? 'traffic' : 'grant';
    const width = style === 'traffic' ? Math.min(6, 1.75 + Math.log10(number) * 1.25) : 1.5;
    const d = `M${x1} ${y1}C${(x1 + x2) / 2} ${y1} ${(x1 + x2) / 2} ${y2} ${x2} ${y2}`;
    return [svg('path', { d, class: style, 'stroke-width': width, 'data-ends': ends })];
  });
  lines.replaceChildren(...paths);
}
