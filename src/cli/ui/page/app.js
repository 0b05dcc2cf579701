// Starts the console, shows the page that the URL names, and keeps it current.

import { Refusal, ask, signIn } from './api.js';
import { byId, html, update } from './dom.js';
import { flowsView } from './flows.js';
import { healthView, troubleCount } from './health.js';
import { itemView } from './item.js';
import { listView } from './list.js';
import { mapView } from './map.js';
import { reachView } from './reach.js';
import { currentRoute, hrefOf } from './route.js';
import { KINDS, icon, notice, prose, time } from './widgets.js';

/** @import { Kind, Overview, View } from './api.js' */

const REFRESH_MILLIS = 1500;
const THEMES = ['system', 'light', 'dark'];
/** @type {Map<string, () => View>} */
const VIEWS = new Map(
  Object.entries({ map: mapView, flows: flowsView, reach: reachView, health: healthView, list: listView, item: itemView }),
);

const main = byId('main');
const networkChoice = /** @type {HTMLSelectElement} */ (byId('network'));
/** @type {View | null} */
let view = null;
let isRefreshing = false;
let isOutdated = false;
let timer = 0;

/** Refreshes take turns, so that a slow answer never replaces a newer one. */
async function refresh() {
  isOutdated = true;
  if (isRefreshing) return;
  isRefreshing = true;
  clearTimeout(timer);
  while (isOutdated) {
    isOutdated = false;
    await load().catch(showFailure);
  }
  isRefreshing = false;
  timer = window.setTimeout(() => document.hidden || refresh(), REFRESH_MILLIS);
}

async function load() {
  const asked = currentRoute().network;
  /** @type {Overview} */
  const overview = await ask('overview');
  const { network: name, page } = currentRoute();
  if (name !== asked) return;
  if (!name && overview.networks.length) return location.replace(hrefOf('map', {}, overview.networks[0]));
  showSidebar(overview);
  const { outage, network } = overview;
  showBanner(outage && ['Reconnecting', 'The Kubernetes API cannot be read.', outage.message, outage.since]);
  const create = VIEWS.get(page);
  if (!name) return showNotice('There is no network yet', 'Create a VPCNetwork, and it appears here.', 'kubectl explain vpcnetwork.spec');
  if (!network) return showNotice(`There is no network ${name}`, 'Choose another, or check which cluster your kubeconfig names.');
  if (!create) return showNotice('There is no such page', 'Choose one from the menu.');
  if (!view) {
    const created = (view = create());
    update(main, [location.hash, Date.now()], () => created.content);
    document.title = `${view.title} · ${name} · vpc-operator`;
    created.firstFocus?.focus();
  }
  await view.refresh({ ...overview, network });
}

/** @param {unknown} error */
function showFailure(error) {
  const status = error instanceof Refusal ? error.status : null;
  if (status === 0) {
    showBanner(['Disconnected', 'The console has stopped.', 'run `kubectl vpc ui` again', null]);
  } else if (status === 401) {
    showBanner(null, 'Locked');
    const advice = 'Open the URL that it prints. This page then works too, with your own rights.';
    showNotice('Start your console to see this page', advice, 'kubectl vpc ui');
  } else {
    showNotice('This cannot be shown', error instanceof Error ? error.message : String(error));
  }
}

/**
 * @param {string} title
 * @param {string} advice
 * @param {string | null} command
 */
function showNotice(title, advice, command = null) {
  view = null;
  update(main, [title, advice], () => notice(title, prose(advice), command));
}

/** @param {[state: string, title: string, cause: string, since: string | null] | null} trouble */
function showBanner(trouble, state = trouble?.[0] ?? 'Live') {
  update(byId('liveness'), state, () => html('span', { class: `badge ${state === 'Live' ? 'ready' : 'warning'}` }, state));
  update(byId('banner'), trouble, () => {
    if (!trouble) return null;
    const [, title, cause, since] = trouble;
    const age = since ? [' What you see is from before ', time(since), ', and updates by itself once that ends.'] : ' What you see is out of date.';
    return html('p', {}, html('strong', {}, title), age, html('small', {}, prose(cause)));
  });
}

/** @param {Overview} overview */
function showSidebar(overview) {
  const { network: name, page, query } = currentRoute();
  const { networks, network } = overview;
  byId('network-field').hidden = networks.length === 0;
  update(networkChoice, [networks, name], () => [
    !network && html('option', { value: '', selected: true, disabled: true }, 'Choose'),
    ...networks.map((one) => html('option', { selected: one === name }, one)),
  ]);
  const trouble = network && troubleCount({ ...overview, network });
  update(byId('nav'), [name, page, query.kind, network?.counts, trouble], () => {
    if (!network) return null;
    /** @type {(href: string, isCurrent: boolean, ...children: import('./dom.js').Child[]) => HTMLElement} */
    const entry = (href, isCurrent, ...children) => html('a', { href, 'aria-current': isCurrent && 'page' }, ...children);
    const alert = (/** @type {number | null} */ number) => !!number && html('span', { class: 'alert', title: `${number} need attention` }, number);
    const kinds = /** @type {Kind[]} */ (Object.keys(KINDS)).filter((kind) => kind !== 'proxy' || network.counts.proxy);
    return [
      entry(hrefOf('map'), page === 'map', icon('map'), 'Map'),
      entry(hrefOf('flows'), page === 'flows', icon('flows'), 'Flows'),
      entry(hrefOf('reach'), page === 'reach', icon('reach'), 'Can it reach?'),
      entry(hrefOf('health'), page === 'health', icon('health'), 'Health', alert(trouble)),
      entry(hrefOf('list'), page === 'list' && !query.kind, icon('search'), 'Search', html('kbd', {}, '/')),
      html('hr'),
      ...kinds.map((kind) => {
        const [total, unhealthy] = network.counts[kind] ?? [0, 0];
        const figure = html('span', { class: 'figure' }, total.toLocaleString('en'));
        return entry(hrefOf('list', { kind }), query.kind === kind && page !== 'flows', icon(kind), KINDS[kind].many, alert(unhealthy), figure);
      }),
    ];
  });
}

/** @param {string} theme */
function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  byId('theme').textContent = `Theme: ${theme}`;
  localStorage.setItem('theme', theme);
}

/** @param {KeyboardEvent} event */
function searchOnSlash(event) {
  const isTyping = event.target instanceof HTMLInputElement || event.target instanceof HTMLSelectElement;
  if (event.key !== '/' || isTyping || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  const box = main.querySelector('input[type=search]');
  if (box instanceof HTMLElement) box.focus();
  else location.hash = hrefOf('list');
}

setTheme(localStorage.getItem('theme') ?? THEMES[0]);
byId('theme').addEventListener('click', () => {
  setTheme(THEMES[(THEMES.indexOf(document.documentElement.dataset.theme ?? '') + 1) % THEMES.length]);
});
byId('skip').addEventListener('click', () => main.focus());
networkChoice.addEventListener('change', () => (location.hash = hrefOf('map', {}, networkChoice.value)));
addEventListener('keydown', searchOnSlash);
await signIn();
addEventListener('hashchange', () => {
  view = null;
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
  refresh();
});
addEventListener('refresh', refresh);
document.addEventListener('visibilitychange', refresh);
refresh();
