// The annotation canvas: shows the open image with its overlays, and turns pointer input into strokes, zoom and pan.
// The input of the outline and polygon tools is passed on to them.
//
// It consists of two stacked <canvas> elements, so that a moving brush redraws only the upper one: the image layer
// (image and prediction) and the scribble layer.

import { getElement } from "./dom.js";
import { clamp } from "./numbers.js";
import { FrameRenderer } from "./renderer.js";
import { Viewport } from "./viewport.js";

/** @import { ClassInfo, ImageState } from "./api.js" */
/** @import { PaintEdit } from "./edit_queue.js" */
/** @import { LabelOverlay } from "./overlays.js" */
/** @import { ShapeTools } from "./shape_tools.js" */
/** @import { ImageWindow, Point } from "./viewport.js" */

/**
 * @typedef {object} DetailCrop The visible window of a large image, at a higher resolution than its preview.
 * @property {ImageWindow} imageWindow
 * @property {ImageBitmap} bitmap
 * @property {LabelOverlay | null} scribbleOverlay
 */

/**
 * @typedef {object} CanvasCallbacks
 * @property {(stroke: PaintEdit) => void} onStroke A stroke is complete.
 * @property {() => void} onMissingClass The user tried to paint while no class exists.
 * @property {(imagePoint: Point) => void} onPickClass The user clicked with Alt held.
 * @property {() => void} onHover The pointer moved over the canvas or left it.
 * @property {(viewport: Viewport) => void} onViewportChange The zoom, the pan or the size of the canvas changed.
 */

/** The element ids of the two layers. */
export const IMAGE_LAYER = "image-layer";
export const SCRIBBLE_LAYER = "scribble-layer";

// Values of PointerEvent.button.
const MIDDLE_BUTTON = 1;
const RIGHT_BUTTON = 2;
const PEN_ERASER_BUTTON = 5;

/** A gesture that stays within this distance of its start, in CSS pixels, is a click. */
const MAX_CLICK_DISTANCE_PX = 5;

const WHEEL_LINE_HEIGHT_PX = 30;
const MAX_WHEEL_DELTA_PX = 60;
// The natural logarithm of the zoom factor, per pixel of wheel movement.
const WHEEL_ZOOM_RATE = 0.004;
const PINCH_ZOOM_RATE = 0.01;

/** The shape tools label whole objects, so they show the labels translucently, with the image underneath. */
const SHAPE_TOOL_LABEL_OPACITY = 0.55;

/** From this many device pixels per preview pixel, a downscaled preview is supplemented by a detail crop. */
const MIN_DETAIL_MAGNIFICATION = 1.3;

/** After assigning a public field, call `requestRedraw`. */
export class AnnotationCanvas {
  /** @type {LabelOverlay | null} */
  predictionOverlay = null;
  /** @type {OffscreenCanvas | null} */
  uncertaintyHeatmap = null;
  /** @type {LabelOverlay | null} The scribbles as last fetched from the server. */
  scribbleOverlay = null;
  /** @type {PaintEdit[]} Complete strokes that `scribbleOverlay` does not contain yet. */
  pendingStrokes = [];
  /** @type {DetailCrop | null} */
  detailCrop = null;
  /** @type {ShapeTools | null} Assigned by its constructor. */
  shapeTools = null;

  /** @type {ClassInfo[]} */
  classes = [];
  /** @type {number | null} */
  selectedClassId = null;
  /** @type {"brush" | "eraser" | "outline" | "polygon" | "pan"} */
  tool = "brush";
  /** @type {"image" | "mask" | "uncertainty"} */
  viewMode = "mask";
  /** Diameter in CSS pixels. */
  brushSize = 12;
  overlayOpacity = 0.45;

  #callbacks;
  #element = getElement("viewport");
  #viewport = new Viewport(this.#element);
  /** @type {ImageBitmap | null} The open image, downscaled if it is large. Null if no image is open. */
  #preview = null;
  /** @type {PaintEdit | null} The stroke that is being drawn. */
  #activeStroke = null;
  #isPanning = false;
  /** @type {{start: Point, button: number, isDrag: boolean} | null} A press that concerns the active shape tool. */
  #shapeGesture = null;
  /** @type {Point | null} In screen coordinates. Null while the pointer is outside the canvas. */
  #pointerPosition = null;
  #dirtyLayers = new Set();

  /** @param {CanvasCallbacks} callbacks */
  constructor(callbacks) {
    this.#callbacks = callbacks;
    const topLayer = getElement(SCRIBBLE_LAYER);
    topLayer.onpointerdown = (event) => this.#handlePointerDown(event);
    topLayer.onpointermove = (event) => this.#handlePointerMove(event);
    topLayer.onpointerup = (event) => this.#handlePointerUp(event);
    topLayer.onpointercancel = (event) => event.isPrimary && this.finishGesture();
    topLayer.onpointerleave = () => this.#setPointerPosition(null);
    topLayer.ondblclick = () => this.#shapeTool?.handleDoubleClick?.();
    topLayer.oncontextmenu = (event) => event.preventDefault();
    topLayer.addEventListener("wheel", (event) => this.#handleWheel(event), { passive: false });
    new ResizeObserver(() => this.#handleResize()).observe(this.#element);
  }

  /** The current zoom and pan. Change them only through the methods of the canvas. */
  get viewport() {
    return this.#viewport;
  }

  /** @returns {Point | null} The pointer in image coordinates, or null while it is outside the canvas. */
  get hoveredImagePoint() {
    return this.#pointerPosition ? this.#viewport.toImagePoint(this.#pointerPosition) : null;
  }

  /**
   * Show another image without overlays. With null for `image` and `preview`, show nothing.
   * It is fitted, unless `keepViewport` is set and it has the size of the previous image.
   * @param {ImageState | null} image
   * @param {ImageBitmap | null} preview
   */
  showImage(image, preview, { keepViewport = false } = {}) {
    const previousSize = this.#viewport.imageSize;
    const hasSameSize = image !== null && image.width === previousSize?.width && image.height === previousSize.height;
    this.#viewport.imageSize = image;
    this.#preview = preview;
    this.predictionOverlay = null;
    this.uncertaintyHeatmap = null;
    this.scribbleOverlay = null;
    this.pendingStrokes = [];
    this.detailCrop = null;
    if (keepViewport && hasSameSize) this.#handleViewportChange();
    else this.fitImage();
  }

  /** @param {ImageBitmap} preview The open image with other display settings. */
  replacePreview(preview) {
    this.#preview = preview;
    this.requestRedraw([IMAGE_LAYER]);
  }

  /** Reset zoom and pan, so that the whole image is visible. */
  fitImage() {
    if (!this.#preview) {
      this.requestRedraw();
      return;
    }
    this.#viewport.fitImage();
    this.#handleViewportChange();
  }

  /**
   * Multiply the zoom by `factor`, unless a stroke is being drawn.
   * @param {number} factor
   * @param {Point} [anchor] The screen point that stays fixed. The center of the canvas by default.
   */
  zoomBy(factor, anchor = this.#viewport.center) {
    if (!this.#preview || this.#activeStroke) return;
    this.#viewport.zoomAt(factor, anchor);
    this.#handleViewportChange();
  }

  /** @returns {ImageWindow | null} The window that needs a detail crop, or null if the preview is sharp enough. */
  getDetailWindow() {
    if (!this.#preview) return null;
    const { imageSize, scale } = this.#viewport;
    const isDownscaled = this.#preview.width !== imageSize.width;
    const magnification = (imageSize.width * scale * devicePixelRatio) / this.#preview.width;
    if (!isDownscaled || magnification < MIN_DETAIL_MAGNIFICATION) return null;
    return this.#viewport.getVisibleWindow();
  }

  /** End the current gesture. A stroke is reported to `onStroke`, and a shape tool's gesture is cancelled. */
  finishGesture() {
    const stroke = this.#activeStroke;
    this.#activeStroke = null;
    this.#isPanning = false;
    if (this.#shapeGesture) this.#shapeTool?.cancelGesture();
    this.#shapeGesture = null;
    if (stroke) this.#callbacks.onStroke(stroke);
  }

  /**
   * Redraw in the next animation frame.
   * @param {string[]} [layers] Both layers by default.
   */
  requestRedraw(layers = [IMAGE_LAYER, SCRIBBLE_LAYER]) {
    if (this.#dirtyLayers.size === 0) requestAnimationFrame(() => this.#renderDirtyLayers());
    for (const layer of layers) this.#dirtyLayers.add(layer);
    this.updateCursor();
  }

  /** Update the position, size and color of the circle that shows the brush. */
  updateCursor() {
    const cursor = getElement("brush-cursor");
    this.#element.dataset.tool = this.tool;
    cursor.hidden = !this.#pointerPosition || !this.#preview || !["brush", "eraser"].includes(this.tool);
    if (cursor.hidden) return;
    const width = this.#getStrokeWidth();
    const diameter = width * this.#viewport.scale;
    const [x, y] = this.#viewport.toScreenPoint(snapToPixelGrid(this.hoveredImagePoint, width));
    const color = this.classes[this.selectedClassId]?.color;
    cursor.style.width = `${diameter}px`;
    cursor.style.height = `${diameter}px`;
    cursor.style.transform = `translate(${x - diameter / 2}px, ${y - diameter / 2}px)`;
    // The suffix is a hexadecimal alpha of 60%.
    cursor.style.background = this.tool === "brush" && color ? `${color}99` : "none";
  }

  get #shapeTool() {
    return this.shapeTools?.activeTool ?? null;
  }

  /** Return the diameter of the brush in image pixels. */
  #getStrokeWidth() {
    return Math.max(Math.round(this.brushSize / this.#viewport.scale), 1);
  }

  /** Resize both layers to the element, in device pixels. A fitted image stays fitted. */
  #handleResize() {
    for (const layer of [IMAGE_LAYER, SCRIBBLE_LAYER]) {
      getElement(layer).width = Math.round(this.#element.clientWidth * devicePixelRatio);
      getElement(layer).height = Math.round(this.#element.clientHeight * devicePixelRatio);
    }
    if (this.#viewport.isFitted) this.fitImage();
    else this.#handleViewportChange();
  }

  #handleViewportChange() {
    this.requestRedraw();
    this.#callbacks.onViewportChange(this.#viewport);
    this.shapeTools?.update();
  }

  /** Zoom around the pointer. */
  #handleWheel(event) {
    event.preventDefault();
    const pixelsPerUnit = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : WHEEL_LINE_HEIGHT_PX;
    const delta = clamp(event.deltaY * pixelsPerUnit, -MAX_WHEEL_DELTA_PX, MAX_WHEEL_DELTA_PX);
    // Browsers report a pinch on a touchpad as a wheel event with Ctrl held.
    const rate = event.ctrlKey ? PINCH_ZOOM_RATE : WHEEL_ZOOM_RATE;
    this.zoomBy(Math.exp(-delta * rate), this.#viewport.getScreenPoint(event));
  }

  /** Start a pan gesture, a stroke or a shape tool's gesture, or pick the class under the pointer. */
  #handlePointerDown(event) {
    /** @type {HTMLElement} */ (document.activeElement).blur();
    if (!this.#preview || !event.isPrimary) return;
    this.#pointerPosition = this.#viewport.getScreenPoint(event);
    const imagePoint = this.hoveredImagePoint;
    const isErasing = this.tool === "eraser" || event.button === PEN_ERASER_BUTTON;
    const shapeGesture = { start: this.#pointerPosition, button: event.button, isDrag: false };
    event.target.setPointerCapture(event.pointerId);
    if (this.tool === "pan" || event.button === MIDDLE_BUTTON || event.button === RIGHT_BUTTON) {
      this.#isPanning = true;
      if (event.button === RIGHT_BUTTON) this.#shapeGesture = shapeGesture;
    } else if (event.altKey) {
      this.#callbacks.onPickClass(imagePoint);
    } else if (!isErasing && this.selectedClassId === null) {
      this.#callbacks.onMissingClass();
    } else if (!isErasing && this.#shapeTool) {
      this.#shapeGesture = shapeGesture;
      this.#shapeTool.startGesture(imagePoint);
    } else {
      const width = this.#getStrokeWidth();
      const points = [snapToPixelGrid(imagePoint, width)];
      this.#activeStroke = { kind: "paint", class: isErasing ? null : this.selectedClassId, width, points };
    }
    this.requestRedraw([SCRIBBLE_LAYER]);
  }

  /** Continue the current gesture. */
  #handlePointerMove(event) {
    if (!event.isPrimary) return;
    const position = this.#viewport.getScreenPoint(event);
    const gesture = this.#shapeGesture;
    if (gesture) {
      const distance = Math.hypot(position[0] - gesture.start[0], position[1] - gesture.start[1]);
      gesture.isDrag ||= distance > MAX_CLICK_DISTANCE_PX;
    }
    if (gesture && !this.#isPanning) {
      if (gesture.isDrag) this.#shapeTool?.dragTo(this.#viewport.toImagePoint(position));
    } else if (this.#isPanning && this.#pointerPosition) {
      this.#viewport.panBy(position[0] - this.#pointerPosition[0], position[1] - this.#pointerPosition[1]);
      this.#handleViewportChange();
    } else if (this.#activeStroke) {
      // The browser merges the pointer samples of one frame into one event. Using all of them keeps curves smooth.
      const samples = event.getCoalescedEvents?.() ?? [];
      for (const sample of samples.length > 0 ? samples : [event]) {
        const imagePoint = this.#viewport.toImagePoint(this.#viewport.getScreenPoint(sample));
        this.#activeStroke.points.push(snapToPixelGrid(imagePoint, this.#activeStroke.width));
      }
      this.requestRedraw([SCRIBBLE_LAYER]);
    }
    this.#setPointerPosition(position);
  }

  #handlePointerUp(event) {
    if (!event.isPrimary) return;
    const gesture = this.#shapeGesture;
    this.#shapeGesture = null;
    this.finishGesture();
    if (!gesture) return;
    if (gesture.button !== RIGHT_BUTTON) this.#shapeTool?.endGesture(event.shiftKey);
    else if (!gesture.isDrag) this.#shapeTool?.handleRightClick(this.#viewport.toImagePoint(gesture.start));
  }

  #setPointerPosition(position) {
    this.#pointerPosition = position;
    this.updateCursor();
    if (this.tool === "polygon") this.requestRedraw([SCRIBBLE_LAYER]);
    this.#callbacks.onHover();
  }

  /** Redraw the layers that `requestRedraw` has marked. */
  #renderDirtyLayers() {
    for (const layer of this.#dirtyLayers) {
      const context = getElement(layer).getContext("2d");
      context.reset();
      if (!this.#preview) continue;
      const renderer = new FrameRenderer(context, this.#viewport);
      if (layer === IMAGE_LAYER) this.#renderImageLayer(renderer);
      else this.#renderScribbleLayer(renderer);
    }
    this.#dirtyLayers.clear();
  }

  /**
   * Draw the image, then the predicted mask or the uncertainty heatmap, then the predicted class boundaries.
   * @param {FrameRenderer} renderer
   */
  #renderImageLayer(renderer) {
    renderer.drawBitmap(this.#preview);
    if (this.detailCrop) renderer.drawBitmap(this.detailCrop.bitmap, this.detailCrop.imageWindow);
    if (this.viewMode === "image" || !this.predictionOverlay || this.overlayOpacity === 0) return;

    // Thin lines and the translucent heatmap need more opacity than the class colors to be equally visible.
    const boundaryOpacity = Math.min(2.5 * this.overlayOpacity, 1);
    if (this.viewMode === "uncertainty") {
      renderer.setOpacity(Math.min(2 * this.overlayOpacity, 1));
      if (this.uncertaintyHeatmap) renderer.drawBitmap(this.uncertaintyHeatmap);
      renderer.setOpacity(Math.min(boundaryOpacity, 0.4));
    } else {
      renderer.setOpacity(this.overlayOpacity);
      renderer.drawBitmap(this.predictionOverlay.fill);
      renderer.setOpacity(boundaryOpacity);
    }
    renderer.drawBoundaries(this.predictionOverlay);
  }

  /**
   * Draw the labels, unless the view mode hides them, and then the draft of the active shape tool.
   * @param {FrameRenderer} renderer
   */
  #renderScribbleLayer(renderer) {
    if (this.viewMode !== "image" || this.#activeStroke) this.#renderScribbles(renderer);
    if (!this.#shapeTool) return;
    renderer.fadeContents(SHAPE_TOOL_LABEL_OPACITY);
    this.#shapeTool.render(renderer, this.classes[this.selectedClassId]?.color);
  }

  /**
   * Draw the saved scribbles, then the strokes and shapes that they do not contain yet.
   * @param {FrameRenderer} renderer
   */
  #renderScribbles(renderer) {
    if (this.scribbleOverlay) renderer.replaceWithOverlay(this.scribbleOverlay);
    if (this.detailCrop?.scribbleOverlay) {
      renderer.replaceWithOverlay(this.detailCrop.scribbleOverlay, this.detailCrop.imageWindow);
    }
    const strokes = [...this.pendingStrokes];
    if (this.#activeStroke) strokes.push(this.#activeStroke);
    for (const stroke of strokes) {
      const color = this.classes[stroke.class]?.color;
      if (stroke.rings) renderer.drawShape(stroke.rings, color);
      else renderer.drawStroke(stroke, color);
    }
  }
}

/**
 * Center a brush of `width` image pixels so that it covers whole pixels, as strokes.py does: on the center of a pixel
 * if `width` is odd, and on a corner between pixels if it is even.
 * @param {Point} imagePoint
 * @returns {Point}
 */
function snapToPixelGrid([x, y], width) {
  const offset = (width % 2) / 2;
  return [Math.floor(x + 0.5 - offset) + offset, Math.floor(y + 0.5 - offset) + offset];
}
