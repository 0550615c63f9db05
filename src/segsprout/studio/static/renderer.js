// Drawing of bitmaps, class boundaries, brush strokes and shapes on one canvas, in image coordinates.

/** @import { PaintEdit } from "./edit_queue.js" */
/** @import { LabelOverlay } from "./overlays.js" */
/** @import { ImageWindow, Point, Viewport } from "./viewport.js" */

const OUTLINE_COLOR = "#fff";
/** From this many CSS pixels per bitmap pixel, pixels are drawn as squares instead of being interpolated. */
const MIN_PIXELATED_SCALE = 5;
const SHADOW_COLOR = "#000a";
const DRAFT_OPACITY = 0.45;
const MARKER_RADIUS_PX = 4;
const SIGNED_MARKER_RADIUS_PX = 6;

/** Draws one frame. Create a new instance for each frame, since the constructor applies the current transform. */
export class FrameRenderer {
  #context;
  #scale;
  /** @type {ImageWindow} */
  #fullWindow;

  /**
   * @param {CanvasRenderingContext2D} context A context that has just been reset.
   * @param {Viewport} viewport
   */
  constructor(context, { imageSize, scale, offsetX, offsetY }) {
    this.#context = context;
    this.#scale = scale;
    this.#fullWindow = [0, 0, imageSize.height, imageSize.width];
    context.scale(devicePixelRatio, devicePixelRatio);
    context.translate(offsetX, offsetY);
    context.scale(scale, scale);
    context.rect(0, 0, imageSize.width, imageSize.height);
    context.clip();
  }

  /** Set the opacity, from 0 to 1, of all later drawing. */
  setOpacity(opacity) {
    this.#context.globalAlpha = opacity;
  }

  /** Multiply the opacity of everything that has been drawn so far by `factor`, from 0 to 1. */
  fadeContents(factor) {
    const [top, left, height, width] = this.#fullWindow;
    this.#context.globalCompositeOperation = "destination-in";
    this.#context.fillStyle = `rgb(0 0 0 / ${factor})`;
    this.#context.fillRect(left, top, width, height);
    this.#context.globalCompositeOperation = "source-over";
  }

  /**
   * Stretch a bitmap over a window of the image.
   * @param {ImageBitmap | OffscreenCanvas} bitmap
   * @param {ImageWindow} [imageWindow] The whole image by default.
   */
  drawBitmap(bitmap, [top, left, height, width] = this.#fullWindow) {
    this.#context.imageSmoothingEnabled = (width * this.#scale) / bitmap.width < MIN_PIXELATED_SCALE;
    this.#context.drawImage(bitmap, left, top, width, height);
  }

  /**
   * Draw an overlay's class boundaries as lines of one CSS pixel.
   * @param {LabelOverlay} overlay
   * @param {ImageWindow} [imageWindow] The window that the overlay covers. The whole image by default.
   */
  drawBoundaries({ fill, boundaries }, [top, left, height, width] = this.#fullWindow) {
    if (!boundaries) return;
    const context = this.#context;
    context.save();
    context.transform(width / fill.width, 0, 0, height / fill.height, left, top);
    context.lineWidth = fill.width / width / this.#scale;
    context.strokeStyle = OUTLINE_COLOR;
    context.stroke(boundaries);
    context.restore();
  }

  /**
   * Replace the contents of a window with an overlay and its boundaries.
   * @param {LabelOverlay} overlay
   * @param {ImageWindow} [imageWindow] The whole image by default.
   */
  replaceWithOverlay(overlay, imageWindow = this.#fullWindow) {
    const [top, left, height, width] = imageWindow;
    this.#context.clearRect(left, top, width, height);
    this.drawBitmap(overlay.fill, imageWindow);
    this.drawBoundaries(overlay, imageWindow);
  }

  /**
   * Draw a saved or queued shape as the scribble overlay will show it.
   * @param {Point[][]} rings Filled by the even-odd rule.
   */
  drawShape(rings, color = OUTLINE_COLOR) {
    const path = createPath(rings, { isClosed: true });
    this.#context.fillStyle = color;
    this.#context.fill(path, "evenodd");
    this.#strokePath(path, OUTLINE_COLOR, 1);
  }

  /**
   * Draw a shape that is not committed yet: translucent, with an outline that is visible on any background.
   * @param {Point[][]} rings Filled by the even-odd rule.
   */
  drawDraft(rings, color = OUTLINE_COLOR) {
    const path = createPath(rings, { isClosed: true });
    this.setOpacity(DRAFT_OPACITY);
    this.#context.fillStyle = color;
    this.#context.fill(path, "evenodd");
    this.setOpacity(1);
    this.#strokePath(path, SHADOW_COLOR, 4);
    this.#strokePath(path, OUTLINE_COLOR, 2);
  }

  /**
   * Draw a dashed line.
   * @param {Point[]} points
   */
  drawGuide(points, color = OUTLINE_COLOR) {
    const path = createPath([points], { isClosed: false });
    this.#strokePath(path, SHADOW_COLOR, 2);
    this.#context.setLineDash([5 / this.#scale, 4 / this.#scale]);
    this.#strokePath(path, color, 1.5);
    this.#context.setLineDash([]);
  }

  /**
   * Draw a disk whose size on the screen does not depend on the zoom.
   * @param {Point} center
   * @param {string} [color]
   * @param {"+" | "-"} [sign] Drawn inside the disk.
   */
  drawMarker([x, y], color = OUTLINE_COLOR, sign = undefined) {
    const radius = (sign ? SIGNED_MARKER_RADIUS_PX : MARKER_RADIUS_PX) / this.#scale;
    const disk = new Path2D();
    disk.arc(x, y, radius, 0, 2 * Math.PI);
    this.#context.fillStyle = color;
    this.#context.fill(disk);
    this.#strokePath(disk, OUTLINE_COLOR, 1.5);
    const arm = radius / 2;
    if (sign) this.#strokePath(new Path2D(`M ${x - arm} ${y} h ${radius}`), SHADOW_COLOR, 1.5);
    if (sign === "+") this.#strokePath(new Path2D(`M ${x} ${y - arm} v ${radius}`), SHADOW_COLOR, 1.5);
  }

  /**
   * Draw a brush stroke with an outline, or erase along an eraser stroke.
   * @param {PaintEdit} stroke
   * @param {string} [color] The color of the stroke's class.
   */
  drawStroke(stroke, color = OUTLINE_COLOR) {
    const context = this.#context;
    const isEraser = stroke.class === null;
    context.lineCap = "round";
    context.lineJoin = "round";
    context.globalCompositeOperation = isEraser ? "destination-out" : "source-over";

    // The offset makes a single click visible: a canvas draws nothing for a path of zero length.
    const [startX, startY] = stroke.points[0];
    context.beginPath();
    context.moveTo(startX + 0.01, startY);
    for (const [x, y] of stroke.points) context.lineTo(x, y);

    context.strokeStyle = OUTLINE_COLOR;
    context.lineWidth = isEraser ? stroke.width : stroke.width + 2 / this.#scale;
    context.stroke();
    context.strokeStyle = color;
    context.lineWidth = stroke.width;
    context.stroke();
    context.globalCompositeOperation = "source-over";
  }

  /** Stroke a path with a line of `width` CSS pixels. */
  #strokePath(path, color, width) {
    this.#context.lineJoin = "round";
    this.#context.strokeStyle = color;
    this.#context.lineWidth = width / this.#scale;
    this.#context.stroke(path);
  }
}

/** @param {Point[][]} polylines */
function createPath(polylines, { isClosed }) {
  const path = new Path2D();
  for (const points of polylines) {
    path.moveTo(...points[0]);
    for (const point of points) path.lineTo(...point);
    if (isClosed) path.closePath();
  }
  return path;
}
