// Builds the page from nodes. A string only ever becomes a text node, so no name or label can turn into markup.

/** @typedef {Node | string | number | false | null | undefined} Leaf */
/** @typedef {Leaf | Leaf[] | Leaf[][]} Child */
/** @typedef {Record<string, string | number | boolean | null | undefined | ((event: Event) => void)>} Attributes */

/**
 * @template {Element} E
 * @param {E} element
 * @param {Attributes} attributes A function listens for the event of its name.
 * @param {Child[]} children
 */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === 'function') element.addEventListener(name, value);
    else if (value || value === 0) element.setAttribute(name, value === true ? '' : String(value));
  }
  element.append(...nodesOf(children));
  return element;
}

/** @param {Child[]} children */
function nodesOf(children) {
  const present = children.flat(2).filter((child) => child || child === 0);
  return present.map((child) => (child instanceof Node ? child : String(child)));
}

/**
 * @template {keyof HTMLElementTagNameMap} T
 * @param {T} tag
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
export function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

/**
 * @param {keyof SVGElementTagNameMap} tag
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS('http://www.w3.org/2000/svg', tag), attributes, children);
}

/** @param {string} id */
export function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** @type {WeakMap<Element, string>} */
const shownData = new WeakMap();

/**
 * Rebuilds a region if its data has changed, and gives the focus back to the same link or button.
 * @param {Element} region
 * @param {unknown} data
 * @param {() => Child} build
 */
export function update(region, data, build) {
  const text = JSON.stringify(data);
  if (shownData.get(region) === text) return false;
  shownData.set(region, text);
  const keyOf = (/** @type {Element} */ element) => element.getAttribute('data-key') ?? element.getAttribute('href');
  const alike = (/** @type {string | null} */ key) =>
    [...region.querySelectorAll('a, button')].filter((element) => key !== null && keyOf(element) === key);
  const focused = document.activeElement;
  const key = focused && region.contains(focused) ? keyOf(focused) : null;
  const place = focused ? alike(key).indexOf(focused) : -1;
  region.replaceChildren(...nodesOf([build()]));
  const successor = alike(key)[place] ?? alike(key)[0];
  if (successor instanceof HTMLElement) successor.focus({ preventScroll: true });
  return true;
}
