// The zoom and pan transform between image coordinates and screen coordinates.

import { clamp } from "./numbers.js";

/** @typedef {[x: number, y: number]} Point */
/** @typedef {[top: number, left: number, height: number, width: number]} ImageWindow In image pixels. */

const FIT_MARGIN_PX = 16;
const MIN_SCALE = 1e-4;
const MAX_SCALE = 40;

/**
 * Maps an image point p to the screen point `scale * p + [offsetX, offsetY]`.
 * Screen coordinates are CSS pixels from the top left corner of the element. Image coordinates are pixels at full
 * resolution. `fitImage`, `zoomAt`, `panBy` and `getVisibleWindow` need `imageSize` to be set.
 */
export class Viewport {
  /** @type {{width: number, height: number} | null} */
  imageSize = null;
  scale = 1;
  offsetX = 0;
  offsetY = 0;
  /** Whether the whole image is fitted to the element, as opposed to zoomed or panned by the user. */
  isFitted = true;

  #element;

  /** @param {HTMLElement} element */
  constructor(element) {
    this.#element = element;
  }

  /** @returns {Point} The center of the element, in screen coordinates. */
  get center() {
    return [this.#element.clientWidth / 2, this.#element.clientHeight / 2];
  }

  /** Center the image at the largest scale that shows all of it. */
  fitImage() {
    this.scale = this.#computeFitScale();
    this.offsetX = (this.#element.clientWidth - this.imageSize.width * this.scale) / 2;
    this.offsetY = (this.#element.clientHeight - this.imageSize.height * this.scale) / 2;
    this.isFitted = true;
  }

  /**
   * Multiply the scale by `factor`, within the range from the fitted scale to MAX_SCALE.
   * @param {number} factor
   * @param {Point} anchor The screen point that stays fixed.
   */
  zoomAt(factor, [anchorX, anchorY]) {
    const scale = Math.min(this.scale * factor, MAX_SCALE);
    if (scale <= this.#computeFitScale()) {
      this.fitImage();
      return;
    }
    const ratio = scale / this.scale;
    this.scale = scale;
    this.panBy((anchorX - this.offsetX) * (1 - ratio), (anchorY - this.offsetY) * (1 - ratio));
  }

  /** Move the image by a distance in CSS pixels, limited so that it still covers the center of the element. */
  panBy(deltaX, deltaY) {
    const [centerX, centerY] = this.center;
    this.offsetX = clamp(this.offsetX + deltaX, centerX - this.imageSize.width * this.scale, centerX);
    this.offsetY = clamp(this.offsetY + deltaY, centerY - this.imageSize.height * this.scale, centerY);
    this.isFitted = false;
  }

  /**
   * @param {MouseEvent} event
   * @returns {Point} The position of the event, in screen coordinates.
   */
  getScreenPoint(event) {
    const bounds = this.#element.getBoundingClientRect();
    return [event.clientX - bounds.left, event.clientY - bounds.top];
  }

  /**
   * Convert a screen point to image coordinates, rounded to a tenth of a pixel.
   * @param {Point} screenPoint
   * @returns {Point}
   */
  toImagePoint([x, y]) {
    return [roundToTenth((x - this.offsetX) / this.scale), roundToTenth((y - this.offsetY) / this.scale)];
  }

  /**
   * @param {Point} imagePoint
   * @returns {Point} In screen coordinates.
   */
  toScreenPoint([x, y]) {
    return [x * this.scale + this.offsetX, y * this.scale + this.offsetY];
  }

  /** @returns {ImageWindow} The smallest window of whole pixels that contains the visible part of the image. */
  getVisibleWindow() {
    const [minX, minY] = this.toImagePoint([0, 0]);
    const [maxX, maxY] = this.toImagePoint([this.#element.clientWidth, this.#element.clientHeight]);
    const top = Math.max(Math.floor(minY), 0);
    const left = Math.max(Math.floor(minX), 0);
    const bottom = Math.min(Math.ceil(maxY), this.imageSize.height);
    const right = Math.min(Math.ceil(maxX), this.imageSize.width);
    return [top, left, bottom - top, right - left];
  }

  /** Return the scale at which the whole image fits into the element, with a margin. */
  #computeFitScale() {
    const horizontalScale = (this.#element.clientWidth - 2 * FIT_MARGIN_PX) / this.imageSize.width;
    const verticalScale = (this.#element.clientHeight - 2 * FIT_MARGIN_PX) / this.imageSize.height;
    return Math.max(Math.min(horizontalScale, verticalScale), MIN_SCALE);
  }
}

function roundToTenth(value) {
  return Math.round(value * 10) / 10;
}
