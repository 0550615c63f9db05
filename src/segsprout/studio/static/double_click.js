// Suppression of the second click of a double click on a button.
//
// The first click can close a dialog or replace the button. The second would then hit whatever is under the pointer:
// it would paint on the canvas, or press a button with the opposite effect.

export const DOUBLE_CLICK_MS = 500;
const MAX_DISTANCE_PX = 5;

/** Ignore a second click unless it hits the same button. A button of the class `single-click` ignores that too. */
export function suppressDoubleClicks() {
  /** @type {{button: Element, event: MouseEvent} | null} */
  let lastClick = null;
  let isSuppressing = false;

  function isUnintendedClick(event) {
    if (!lastClick || event.timeStamp - lastClick.event.timeStamp > DOUBLE_CLICK_MS) return false;
    const distance = Math.hypot(event.clientX - lastClick.event.clientX, event.clientY - lastClick.event.clientY);
    const isRepeatable = lastClick.button.contains(event.target) && !lastClick.button.matches(".single-click");
    return distance <= MAX_DISTANCE_PX && !isRepeatable;
  }

  function handleEvent(event) {
    // Keyboard activation also fires a click, with a `detail` of 0.
    if (event.type === "click" && event.detail === 0) return;
    if (event.type === "pointerdown") isSuppressing = isUnintendedClick(event);
    if (isSuppressing) {
      event.preventDefault();
      event.stopImmediatePropagation();
    } else if (event.type === "click") {
      const button = event.target.closest("button");
      lastClick = button && { button, event };
    }
  }

  for (const type of ["pointerdown", "click"]) addEventListener(type, handleEvent, { capture: true });
}
