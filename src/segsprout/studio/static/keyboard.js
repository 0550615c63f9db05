// Keyboard shortcuts.

/**
 * Key names are values of KeyboardEvent.key, with letters in lower case.
 * @typedef {object} Shortcuts
 * @property {Record<string, () => void>} pressActions The action for a press of each key.
 * @property {Record<string, (isDown: boolean) => void>} holdActions Called once on key down and once on key up.
 * @property {(index: number, isShiftHeld: boolean) => void} onDigit The keys 1 to 9 and 0 have the indices 0 to 9.
 * @property {() => void} onUndo
 * @property {() => void} onRedo
 */

/**
 * Install the keyboard listeners of the page.
 * @param {Shortcuts} shortcuts
 */
export function bindShortcuts({ pressActions, holdActions, onDigit, onUndo, onRedo }) {
  const heldKeys = new Set();

  function holdKey(key) {
    if (!heldKeys.has(key)) holdActions[key](true);
    heldKeys.add(key);
  }

  function releaseKey(key) {
    if (heldKeys.delete(key)) holdActions[key](false);
  }

  /** Run the shortcut for a keydown event, and return whether there is one. */
  function runShortcut(event, key) {
    if ((event.ctrlKey || event.metaKey) && !event.altKey) {
      if (key === "z" && !event.shiftKey) onUndo();
      else if (key === "z" || key === "y") onRedo();
      else return false;
      return true;
    }
    // Alt with an arrow key navigates the browser's history.
    if (event.altKey && key.startsWith("Arrow")) return false;

    // With Shift, a digit key produces a symbol. If that symbol is a shortcut, as "/" is, it takes precedence.
    const digit = key in pressActions ? null : parseDigit(event);
    if (digit !== null) {
      onDigit(digit === 0 ? 9 : digit - 1, event.shiftKey);
    } else if (key in holdActions) {
      holdKey(key);
    } else if (key in pressActions) {
      // An auto-repeating Enter would accept masks that the user has not seen.
      if (!(key === "Enter" && event.repeat)) pressActions[key]();
    } else {
      return false;
    }
    return true;
  }

  addEventListener("keydown", (event) => {
    const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
    if (isHandledByControl(event.target, key)) return;
    if (runShortcut(event, key)) event.preventDefault();
  });
  addEventListener("keyup", (event) => releaseKey(event.key.toLowerCase()));
  addEventListener("blur", () => [...heldKeys].forEach(releaseKey));
  addEventListener("click", blurClickedControl);
}

/** Return whether a key belongs to an open dialog or to the focused element, and so is not a shortcut. */
function isHandledByControl(focusedElement, key) {
  if (document.querySelector("dialog[open]")) return true;
  if (focusedElement.matches("button, a, summary, input[type=color], input[type=checkbox]")) {
    return key === "Enter" || key === " ";
  }
  if (focusedElement.matches("input[type=range]")) return key.startsWith("Arrow");
  return focusedElement.matches("input, select");
}

/** Return the digit of the physical key or else of the typed character, or null if neither is a digit. */
function parseDigit(event) {
  if (/^Digit\d$/.test(event.code)) return Number(event.code.at(-1));
  return /^\d$/.test(event.key) ? Number(event.key) : null;
}

/** Take the focus off a clicked button or slider, so that shortcuts work. Keyboard activation keeps the focus. */
function blurClickedControl(event) {
  const isPointerClick = event.detail > 0;
  if (isPointerClick) event.target.closest("button, a, summary, input[type=range], input[type=checkbox]")?.blur();
}
