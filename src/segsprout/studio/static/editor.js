// The state of the open image: fetches its data for the canvas, and passes the user's edits to the edit queue.
//
// Every fetch is asynchronous, so each one checks on completion that its image is still the open one.

import { HttpError, fetchBitmap, fetchJson, fetchLabelMap } from "./api.js";
import { IMAGE_LAYER, SCRIBBLE_LAYER } from "./canvas.js";
import { computeAreaFractions, createLabelOverlay, createUncertaintyHeatmap, getIgnoreIndex } from "./overlays.js";
import { coalesceCalls } from "./scheduling.js";

/** @import { ImageState, ImageSummary, LabelMap } from "./api.js" */
/** @import { AnnotationCanvas } from "./canvas.js" */
/** @import { Edit, EditQueue, PaintEdit, QueuedEdit } from "./edit_queue.js" */
/** @import { ImageWindow, Point } from "./viewport.js" */

const DETAIL_DEBOUNCE_MS = 150;

export class Editor {
  /** @type {string | null} The key of the image that was requested last. It differs from `image.key` while loading. */
  requestedKey = null;
  /** @type {ImageState | null} The image on the canvas. */
  image = null;
  /** @type {LabelMap | null} */
  prediction = null;
  /** @type {ArrayLike<number>} The fraction of the prediction that each class covers, indexed by class id. */
  areaFractions = [];
  /** Why the image or its prediction cannot be shown. Empty if there is no error. */
  errorMessage = "";
  /** @type {ImageState | null} The previous image, if accepting its mask was the last action. Undo returns to it. */
  lastAcceptedImage = null;
  /** The query string that selects the displayed bands and their contrast. Change it with `setDisplayQuery`. */
  displayQuery = "";

  #canvas;
  #editQueue;
  #onChange;
  #modelGeneration = 0;
  /** The number of edits that this tab has saved. If it changes during a fetch, the response may be outdated. */
  #savedEditCount = 0;
  /** @type {PaintEdit[]} Strokes that were saved after the scribble overlay was last fetched. */
  #recentlySavedStrokes = [];
  #detailTimer;
  #shouldKeepViewport = false;
  /** Whether a fetch has failed without a response since the last status poll. */
  #hasMissedFetch = false;

  /**
   * @param {AnnotationCanvas} canvas
   * @param {EditQueue} editQueue
   * @param {() => void} onChange Called whenever a public field may have changed.
   */
  constructor(canvas, editQueue, onChange) {
    this.#canvas = canvas;
    this.#editQueue = editQueue;
    this.#onChange = onChange;
  }

  /** Whether the requested image is the one on the canvas. */
  get isLoaded() {
    return this.image?.key === this.requestedKey;
  }

  /** @returns {QueuedEdit[]} The unsaved edits of the image on the canvas. */
  get pendingEdits() {
    return this.#editQueue.getPendingEdits(this.image?.key);
  }

  /** Whether all edits of the image are saved, and the prediction on the canvas reflects them. */
  get isUpToDate() {
    return this.isLoaded && this.prediction?.revision === this.image.revision && this.pendingEdits.length === 0;
  }

  /** Whether the prediction on the canvas can be saved as the image's mask. */
  get canAcceptMask() {
    return this.isUpToDate && this.prediction.isComplete && !this.image.hasEditedMask;
  }

  /** @returns {Set<number>} The class ids of the image's tags, including unsaved edits. */
  get tags() {
    const tags = new Set(this.image?.tags);
    for (const edit of this.pendingEdits) {
      if (edit.kind !== "tag") continue;
      if (edit.present) tags.add(edit.class);
      else tags.delete(edit.class);
    }
    return tags;
  }

  /**
   * Start loading an image. The previous one stays on the canvas until then.
   * With `keepViewport`, zoom and pan are kept if both images have the same size.
   */
  openImage(key, { keepViewport = false } = {}) {
    this.requestedKey = key;
    this.#shouldKeepViewport = keepViewport;
    this.lastAcceptedImage = null;
    this.#loadRequestedImage();
  }

  /** Show the pixels with other display settings. Zoom, pan and the overlays are kept. */
  setDisplayQuery(query) {
    if (query === this.displayQuery) return;
    this.displayQuery = query;
    this.#loadPreview();
    this.#loadDetailCrop();
  }

  /**
   * Queue an edit of the image on the canvas.
   * @param {Edit} edit
   */
  submitEdit(edit) {
    this.lastAcceptedImage = null;
    if (this.image) this.#editQueue.addEdit(this.image, edit);
  }

  /**
   * Adopt the state that resulted from one of this tab's edits.
   * @param {QueuedEdit} edit
   * @param {ImageState} image
   */
  handleSavedEdit(edit, image) {
    this.#savedEditCount++;
    if (image.key === this.lastAcceptedImage?.key) this.lastAcceptedImage = image;
    if (image.key !== this.image?.key) return;
    if (edit.kind === "paint") this.#recentlySavedStrokes.push(edit);
    this.#setImageState(image);
  }

  /**
   * Refetch whatever a status poll shows to be outdated: after retraining, another tab's edit, or a failed load.
   * @param {Partial<ImageSummary>} summary The server's summary of the requested image.
   * @param {number} modelGeneration
   */
  handleServerStatus(summary, modelGeneration) {
    const isNewModel = modelGeneration !== this.#modelGeneration;
    this.#modelGeneration = modelGeneration;
    if (!this.isLoaded) {
      if (!this.errorMessage) this.#loadRequestedImage();
      return;
    }
    if (this.#hasMissedFetch) {
      this.#hasMissedFetch = false;
      this.#loadPreview();
      this.#loadDetailCrop();
      this.refreshImageState();
      return;
    }
    const hasChanged = summary.revision !== this.image.revision || summary.hasEditedMask !== this.image.hasEditedMask;
    if (hasChanged && this.pendingEdits.length === 0) this.refreshImageState();
    else if (isNewModel && this.prediction?.generation !== modelGeneration) this.#loadPrediction();
  }

  /** Refetch the annotation state and the overlays of the image on the canvas. Zoom and pan are kept. */
  async refreshImageState() {
    const savedEditCount = this.#savedEditCount;
    await this.#runFetch(this.image?.key, async (key) => {
      const image = await fetchJson(`images/${key}`);
      if (key === this.image?.key && savedEditCount === this.#savedEditCount) this.#setImageState(image);
    });
  }

  /** Give the canvas the strokes that its scribble overlay does not contain yet. */
  updatePendingStrokes() {
    const unsavedStrokes = this.pendingEdits.filter((edit) => edit.kind === "paint");
    this.#canvas.pendingStrokes = [...this.#recentlySavedStrokes, ...unsavedStrokes];
    this.#canvas.requestRedraw([SCRIBBLE_LAYER]);
  }

  /** Fetch a high-resolution crop of the visible window, once the viewport has stopped changing. */
  scheduleDetailCrop() {
    clearTimeout(this.#detailTimer);
    this.#detailTimer = setTimeout(this.#loadDetailCrop, DETAIL_DEBOUNCE_MS);
  }

  /**
   * @param {Point} imagePoint
   * @returns {number | null} The predicted class id, or null outside the image and where there is no prediction.
   */
  getClassIdAt([x, y]) {
    const { image, prediction } = this;
    if (!image || !prediction || x < 0 || y < 0 || x >= image.width || y >= image.height) return null;
    const row = Math.floor((y * prediction.height) / image.height);
    const column = Math.floor((x * prediction.width) / image.width);
    const classId = prediction.classIds[row * prediction.width + column];
    const isValid = classId < this.#canvas.classes.length && classId !== getIgnoreIndex(prediction);
    return isValid ? classId : null;
  }

  /** Adopt a new state of the image on the canvas, and refetch the overlays, which depend on it. */
  #setImageState(image) {
    // These two describe the pixels on the canvas, so they change only when the image is opened again.
    const { fileVersion, contentDigest } = this.image;
    this.image = { ...image, fileVersion, contentDigest };
    this.#loadPrediction();
    this.#loadScribbles();
    this.#onChange();
  }

  /** Put another image on the canvas. With null for both arguments, clear it. */
  #replaceImage(image, preview) {
    // A stroke in progress belongs to the previous image, so it is submitted first.
    this.#canvas.finishGesture();
    this.image = image;
    this.prediction = null;
    this.areaFractions = [];
    this.errorMessage = "";
    this.#recentlySavedStrokes = [];
    this.#canvas.showImage(image, preview, { keepViewport: this.#shouldKeepViewport });
    this.updatePendingStrokes();
    if (image) this.#setImageState(image);
  }

  /**
   * Run a task that fetches data of one image, and record an error response in `errorMessage`.
   * The header shows connection errors, and `handleServerStatus` refetches after them.
   * @param {string | null | undefined} key Without a key, the task is skipped.
   * @param {(key: string) => Promise<void>} task
   */
  async #runFetch(key, task) {
    try {
      if (key) await task(key);
    } catch (error) {
      if (!(error instanceof HttpError)) this.#hasMissedFetch = true;
      else if (key === this.requestedKey) this.errorMessage = error.message;
    }
    this.#onChange();
  }

  #loadRequestedImage = coalesceCalls(async () => {
    if (this.isLoaded) {
      // The first suggestion, or a status poll during a slow load, can request the image that is already on the
      // canvas. Loading it again would reset the zoom that the user has set in the meantime.
      this.refreshImageState();
    } else {
      await this.#runFetch(this.requestedKey, (key) => this.#fetchImage(key));
    }
  });

  #loadPreview = coalesceCalls(() => this.#runFetch(this.image?.key, (key) => this.#fetchPreview(key)));

  #loadPrediction = coalesceCalls(() => this.#runFetch(this.image?.key, (key) => this.#fetchPrediction(key)));

  #loadScribbles = coalesceCalls(() => this.#runFetch(this.image?.key, (key) => this.#fetchScribbles(key)));

  #loadDetailCrop = coalesceCalls(() => this.#runFetch(this.image?.key, (key) => this.#fetchDetailCrop(key)));

  /** Fetch an image's state and preview, and put them on the canvas. A failure clears the canvas. */
  async #fetchImage(key) {
    const savedEditCount = this.#savedEditCount;
    const { displayQuery } = this;
    let image = null;
    let preview = null;
    try {
      [image, preview] = await Promise.all([fetchJson(`images/${key}`), this.#fetchPixels(key)]);
    } finally {
      if (key === this.requestedKey) {
        this.#replaceImage(image, preview);
        if (savedEditCount !== this.#savedEditCount) this.refreshImageState();
        if (displayQuery !== this.displayQuery) this.#loadPreview();
      }
    }
  }

  /**
   * Fetch the preview of image `key`, or a window of the full image, with the current display settings.
   * @param {string} key
   * @param {ImageWindow} [imageWindow]
   */
  #fetchPixels(key, imageWindow) {
    const query = [imageWindow && `window=${imageWindow}`, this.displayQuery].filter(Boolean).join("&");
    return fetchBitmap(`images/${key}/preview${query && `?${query}`}`);
  }

  /** Replace the preview on the canvas, unless another image has been opened meanwhile. */
  async #fetchPreview(key) {
    const preview = await this.#fetchPixels(key);
    if (key === this.image?.key) this.#canvas.replacePreview(preview);
  }

  /** Fetch and show the prediction for image `key`, unless another image has been opened meanwhile. */
  async #fetchPrediction(key) {
    const prediction = await fetchLabelMap(`images/${key}/prediction`);
    if (key !== this.image?.key) return;
    this.prediction = prediction;
    this.areaFractions = computeAreaFractions(prediction);
    this.errorMessage = "";
    this.#canvas.predictionOverlay = createLabelOverlay(prediction, this.#canvas.classes);
    this.#canvas.uncertaintyHeatmap = createUncertaintyHeatmap(prediction);
    this.#canvas.requestRedraw([IMAGE_LAYER]);
    // benchmarks/studio.py measures the latency up to this mark.
    performance.mark("prediction");
  }

  /** Fetch the saved scribbles for the whole image, and for the detail crop if there is one. */
  async #fetchScribbles(key) {
    const includedStrokes = [...this.#recentlySavedStrokes];
    const { detailCrop, classes } = this.#canvas;
    const [scribbles, cropScribbles] = await Promise.all([
      fetchLabelMap(`images/${key}/scribbles`),
      detailCrop ? fetchLabelMap(`images/${key}/scribbles?window=${detailCrop.imageWindow}`) : null,
    ]);
    if (key !== this.image?.key) return;
    this.#canvas.scribbleOverlay = createLabelOverlay(scribbles, classes);
    if (detailCrop) detailCrop.scribbleOverlay = createLabelOverlay(cropScribbles, classes);
    this.#recentlySavedStrokes = this.#recentlySavedStrokes.filter((stroke) => !includedStrokes.includes(stroke));
    this.updatePendingStrokes();
  }

  /** Replace the detail crop with one of the visible window, or remove it if the preview is sharp enough. */
  async #fetchDetailCrop(key) {
    const imageWindow = this.#canvas.getDetailWindow();
    if (!imageWindow && !this.#canvas.detailCrop) return;
    let detailCrop = null;
    if (imageWindow) {
      const bitmap = await this.#fetchPixels(key, imageWindow);
      detailCrop = { imageWindow, bitmap, scribbleOverlay: null };
    }
    if (key !== this.image?.key) return;
    this.#canvas.detailCrop = detailCrop;
    this.#canvas.requestRedraw();
    this.#loadScribbles();
  }
}
