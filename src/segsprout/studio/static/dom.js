// DOM helpers. Strings are always inserted as text nodes, never parsed as HTML.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const TOAST_DURATION_MS = 6000;
const PRESERVED_SUFFIX_LENGTH = 10;

let toastTimer;

/**
 * @param {string} id
 * @returns {any} The element of index.html with that id.
 */
export function getElement(id) {
  return document.getElementById(id);
}

/**
 * Create an element, assign its properties and append its children.
 * @param {string} tagName
 * @param {object} [properties]
 * @param {...(Node | string)} children
 * @returns {any}
 */
export function createElement(tagName, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children);
  return element;
}

/** Create an SVG element that shows the symbol `icon-${name}` of index.html. */
export function createIcon(name) {
  const icon = document.createElementNS(SVG_NAMESPACE, "svg");
  icon.append(document.createElementNS(SVG_NAMESPACE, "use"));
  setIcon(icon, name);
  return icon;
}

/** Change the symbol that an element from `createIcon` shows. */
export function setIcon(icon, name) {
  icon.firstChild.setAttribute("href", `#icon-${name}`);
}

/** In a button group, mark as pressed only the button whose `data-${attribute}` equals `value`. */
export function setPressedButton(group, attribute, value) {
  for (const button of group.children) button.ariaPressed = button.dataset[attribute] === value;
}

/** Call `onSelect` with the value of `data-${attribute}` whenever a button of the group is clicked. */
export function bindButtonGroup(group, attribute, onSelect) {
  for (const button of group.children) button.onclick = () => onSelect(button.dataset[attribute]);
}

/** Set an element's text only if it differs. A redundant write causes a reflow, and screen readers repeat it. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Set the text of an element of the class `file-name`, which omits the middle of a name that does not fit. */
export function setFileName(element, name) {
  if (element.textContent === name) return;
  const characters = [...name];
  element.replaceChildren(
    createElement("span", { className: "truncated" }, characters.slice(0, -PRESERVED_SUFFIX_LENGTH).join("")),
    createElement("span", {}, characters.slice(-PRESERVED_SUFFIX_LENGTH).join("")),
  );
}

/** Show an error message for a few seconds. */
export function showToast(message) {
  const toast = getElement("toast");
  toast.textContent = message;
  toast.hidden = false;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => {
    toast.hidden = true;
  }, TOAST_DURATION_MS);
}
