// The sliders that move through the slices of a stack or the frames of a video, one for each of its axes.

import { fetchJson } from "./api.js";
import { createElement, getElement, setText } from "./dom.js";
import { clamp, formatNumber } from "./numbers.js";
import { coalesceCalls } from "./scheduling.js";

/** @import { ImageState } from "./api.js" */

/**
 * @typedef {object} Slice
 * @property {string} key
 * @property {number[]} position The 0-based index along each axis.
 * @property {boolean} isLabeled
 */

/**
 * @typedef {object} Stack
 * @property {{title: string, size: number}[]} axes The first is the one that the main keys move along.
 * @property {Slice[]} slices In order. With --frame-step, not every position has one.
 */

const KEY_HINTS = [", and .", "< and >"];

export class SliceBar {
  #onOpen;
  /** @type {Stack} */
  #stack = { axes: [], slices: [] };
  /** @type {Map<string, Slice>} */
  #slicesByKey = new Map();
  /** @type {Slice | undefined} The requested image, if it is in the stack. */
  #currentSlice;
  /** @type {ImageState | null} The last image that was open, which determines the stack. */
  #image = null;
  /** Identifies the stack and the state of its labels that were requested last. */
  #requestedState = "";
  /** @type {{element: HTMLElement, slider: HTMLInputElement, ticks: HTMLElement, counter: HTMLElement}[]} */
  #rows = [];
  #requestedKey = null;

  /** @param {(key: string) => void} onOpen */
  constructor(onOpen) {
    this.#onOpen = onOpen;
  }

  /** Return whether an image is a slice of the stack that is shown. */
  containsImage(key) {
    return this.#slicesByKey.has(key);
  }

  /** Open the slice `offset` steps away along an axis. Nothing happens without that axis, or at its end. */
  stepAlongAxis(axisIndex, offset) {
    if (!this.#currentSlice || axisIndex >= this.#stack.axes.length) return;
    const slices = this.#getSlicesAlongAxis(axisIndex);
    const slice = slices[clamp(slices.indexOf(this.#currentSlice) + offset, 0, slices.length - 1)];
    if (slice !== this.#currentSlice) this.#onOpen(slice.key);
  }

  /**
   * @param {ImageState | null} image The image on the canvas.
   * @param {string | null} requestedKey The sliders follow this, so that they do not lag behind while slices load.
   * @param {string | undefined} labelRevision Changes when another image gets labels.
   */
  update(image, requestedKey, labelRevision) {
    this.#requestedKey = requestedKey;
    this.#image = image ?? this.#image;
    const state = this.#image?.stackKey ? `${this.#image.stackKey} ${labelRevision}` : "";
    if (state !== this.#requestedState) {
      this.#requestedState = state;
      this.#loadStack();
    }
    if (this.#slicesByKey.get(requestedKey) !== this.#currentSlice) this.#renderPosition();
  }

  #loadStack = coalesceCalls(async () => {
    const { key, stackKey } = this.#image;
    let stack;
    try {
      stack = stackKey ? await fetchJson(`images/${key}/stack`) : { axes: [], slices: [] };
    } catch {
      // The next update tries again.
      this.#requestedState = "failed";
      return;
    }
    // A slider that is being dragged must not be replaced.
    if (JSON.stringify(stack.axes) !== JSON.stringify(this.#stack.axes)) {
      this.#rows = stack.axes.map(({ title }, axisIndex) => this.#createRow(title, axisIndex));
      getElement("slice-bar").replaceChildren(...this.#rows.map((row) => row.element));
    }
    this.#stack = stack;
    this.#slicesByKey = new Map(stack.slices.map((slice) => [slice.key, slice]));
    this.#renderPosition();
  });

  /** @returns {Slice[]} The slices whose position differs from that of the current one only along this axis. */
  #getSlicesAlongAxis(axisIndex) {
    const { position } = this.#currentSlice;
    return this.#stack.slices.filter((slice) =>
      slice.position.every((index, otherAxisIndex) => otherAxisIndex === axisIndex || index === position[otherAxisIndex]),
    );
  }

  #createRow(title, axisIndex) {
    const slider = createElement("input", { type: "range", min: 0, ariaLabel: title });
    slider.oninput = () => this.#onOpen(this.#getSlicesAlongAxis(axisIndex)[slider.valueAsNumber].key);
    const ticks = createElement("span", { className: "ticks" });
    const counter = createElement("span", { className: "counter" });
    const element = createElement("label", {}, createElement("span", {}, title));
    element.title = `${KEY_HINTS[axisIndex] ? `Keys: ${KEY_HINTS[axisIndex]}  ` : ""}Green marks have labels.`;
    element.append(createElement("span", { className: "track" }, ticks, slider), counter);
    return { element, slider, ticks, counter };
  }

  #renderPosition() {
    this.#currentSlice = this.#slicesByKey.get(this.#requestedKey);
    getElement("slice-bar").hidden = !this.#currentSlice;
    if (!this.#currentSlice) return;
    for (const [axisIndex, { slider, ticks, counter }] of this.#rows.entries()) {
      const slices = this.#getSlicesAlongAxis(axisIndex);
      slider.max = String(slices.length - 1);
      slider.valueAsNumber = slices.indexOf(this.#currentSlice);
      const number = this.#currentSlice.position[axisIndex] + 1;
      setText(counter, `${formatNumber(number)} of ${formatNumber(this.#stack.axes[axisIndex].size)}`);
      ticks.replaceChildren();
      for (const [index, { isLabeled }] of slices.entries()) {
        if (!isLabeled) continue;
        ticks.appendChild(createElement("i")).style.left = `${(100 * index) / Math.max(slices.length - 1, 1)}%`;
      }
    }
  }
}
