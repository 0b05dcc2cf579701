// Keeps all of a page's state in the URL's fragment, as #/NETWORK/PAGE?NAME=VALUE, so that any view can be linked to.

/** @typedef {Record<string, string | null | undefined>} Query */

export function currentRoute() {
  const [path, ...query] = location.hash.slice(1).split('?');
  const [, network = '', page = ''] = path.split('/');
  return { network, page: page || 'map', query: Object.fromEntries(new URLSearchParams(query.join('?'))) };
}

/** @param {Query} query */
export function queryText(query) {
  const given = Object.entries(query).flatMap(([name, value]) => (value ? [[name, value]] : []));
  return given.length ? `?${new URLSearchParams(given)}` : '';
}

/**
 * @param {string} page
 * @param {Query} query
 */
export function hrefOf(page, query = {}, network = currentRoute().network) {
  return `#/${network}/${page}${queryText(query)}`;
}

/**
 * Changes the query without a new entry in the history, and without rebuilding the page's controls.
 * @param {Query} changes
 */
export function amendQuery(changes) {
  const { page, query } = currentRoute();
  history.replaceState(null, '', hrefOf(page, { ...query, ...changes }));
  dispatchEvent(new Event('refresh'));
}
