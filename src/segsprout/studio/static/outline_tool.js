// The outline tool: clicks and boxes prompt SAM on the server, which answers with the object's outline.

import { HttpError } from "./api.js";
import { showToast } from "./dom.js";
import { clamp, formatPercentage } from "./numbers.js";
import { OutlineClient } from "./outline_client.js";
import { coalesceCalls } from "./scheduling.js";

/** @import { ImageState } from "./api.js" */
/** @import { ImageView, Prompt } from "./outline_client.js" */
/** @import { FrameRenderer } from "./renderer.js" */
/** @import { ShapeTool, ShapeToolContext } from "./shape_tools.js" */
/** @import { ImageWindow, Point } from "./viewport.js" */

/**
 * @typedef {object} Draft One object.
 * @property {ImageState} image
 * @property {ImageView} view
 * @property {Prompt[]} prompts Never empty. The array is replaced, not changed.
 * @property {Prompt[]} answeredPrompts The array that `rings` belongs to.
 * @property {Point[][]} rings
 * @property {string | null} committedClassName Set if the draft was committed before its outline arrived.
 */

const PREFETCH_DEBOUNCE_MS = 250;
/** If at least this fraction of the image is visible, the whole image is used, whose embedding is prefetched. */
const MIN_WHOLE_IMAGE_FRACTION = 0.6;
/** Set once the model has been loaded for this browser. Images are then prefetched before the tool is selected. */
const HAS_USED_TOOL_STORAGE_KEY = "has used outline tool";
const ADDITIVE_COLOR = "#4fd69c";
const SUBTRACTIVE_COLOR = "#ff5546";

/** @implements {ShapeTool} */
export class OutlineTool {
  #context;
  #client = new OutlineClient(() => this.#handleStatusChange());
  /** @type {Draft[]} Of all images, oldest first. */
  #drafts = [];
  /** @type {Point[] | null} The point where the pointer was pressed and, after a drag, its current position. */
  #gesturePoints = null;
  #isSelected = false;
  #hasUsedTool = localStorage.getItem(HAS_USED_TOOL_STORAGE_KEY) !== null;
  #prefetchSignature = "";
  #prefetchTimer;

  /** @param {ShapeToolContext} context */
  constructor(context) {
    this.#context = context;
  }

  get hasDraft() {
    return this.#imageDrafts.length > 0;
  }

  get canCommit() {
    const draft = this.#openDraft;
    return Boolean(draft) && (!isAnswered(draft) || draft.rings.length > 0);
  }

  /** The number of committed drafts, of all images, that wait for their outline. */
  get waitingCount() {
    return this.#drafts.filter((draft) => draft.committedClassName !== null).length;
  }

  /** Whether the model could not be loaded. */
  get isUnavailable() {
    return this.#client.status.state === "failed";
  }

  get hint() {
    const { state, downloadFraction, errorMessage } = this.#client.status;
    if (state === "failed") return `Outlining is off. ${errorMessage}`;
    if (typeof downloadFraction === "number") return `Downloading the model: ${formatPercentage(downloadFraction)}`;
    if (state !== "ready") return "Loading the model…";
    if (this.#imageDrafts.some((draft) => draft.answeredPrompts.length === 0)) return "Finding the outline…";
    if (!this.hasDraft) return "Click an object, or drag a box around it.";
    if (this.#openDraft?.rings.length === 0) return "No object was found. Click again, or drag a box.";
    return "Click to add a part, Shift+click to remove one.";
  }

  /** Follow a change of the selected tool, the open image or the viewport. */
  update(isSelected) {
    const isNewlySelected = isSelected && !this.#isSelected;
    this.#isSelected = isSelected;
    const views = this.#listViewsToPrefetch();
    const signature = JSON.stringify(views);
    if (views.length === 0 || (signature === this.#prefetchSignature && !isNewlySelected)) return;
    this.#prefetchSignature = signature;
    clearTimeout(this.#prefetchTimer);
    const delay = isNewlySelected ? 0 : PREFETCH_DEBOUNCE_MS;
    this.#prefetchTimer = setTimeout(() => this.#client.prefetchViews(views), delay);
  }

  retryLoading() {
    this.#client.retryLoading();
  }

  startGesture(point) {
    if (!this.isUnavailable) this.#gesturePoints = [point];
  }

  dragTo(point) {
    if (!this.#gesturePoints) return;
    this.#gesturePoints[1] = point;
    this.#context.onChange();
  }

  endGesture(isShiftHeld) {
    const points = this.#gesturePoints;
    this.cancelGesture();
    if (points) this.#addPrompt(points, !isShiftHeld);
  }

  cancelGesture() {
    this.#gesturePoints = null;
    this.#context.onChange();
  }

  handleRightClick(point) {
    if (this.#openDraft) this.#addPrompt([point], false);
  }

  /** Commit the draft as soon as its outline has arrived. Further clicks start another object. */
  commitDraft() {
    const { classes, selectedClassId } = this.#context.canvas;
    this.#openDraft.committedClassName = classes[selectedClassId].name;
    this.#processDrafts();
  }

  undoStep() {
    const draft = this.#imageDrafts.at(-1);
    if (draft.committedClassName !== null) draft.committedClassName = null;
    else this.#setPrompts(draft, draft.prompts.slice(0, -1));
    this.#processDrafts();
  }

  discardDraft() {
    this.#removeDraft(this.#imageDrafts.at(-1));
    this.#context.onChange();
  }

  /** @param {FrameRenderer} renderer */
  render(renderer, color) {
    for (const { rings, prompts } of this.#imageDrafts) {
      renderer.drawDraft(rings, color);
      for (const { points, isAdditive } of prompts) {
        const promptColor = isAdditive ? ADDITIVE_COLOR : SUBTRACTIVE_COLOR;
        if (points.length === 1) renderer.drawMarker(points[0], promptColor, isAdditive ? "+" : "-");
        else renderer.drawGuide(traceBox(points), promptColor);
      }
    }
    if (this.#gesturePoints?.length === 2) renderer.drawGuide(traceBox(this.#gesturePoints));
  }

  get #imageDrafts() {
    return this.#drafts.filter((draft) => draft.view.key === this.#context.editor.image?.key);
  }

  /** @returns {Draft | undefined} The draft that the next click refines. */
  get #openDraft() {
    return this.#imageDrafts.findLast((draft) => draft.committedClassName === null);
  }

  /** @returns {ImageView[]} The view that the next click needs, and the image that is likely to be opened next. */
  #listViewsToPrefetch() {
    const { canvas, editor, getNextKey } = this.#context;
    if (!editor.isLoaded || !(this.#isSelected || this.#hasUsedTool)) return [];
    const imageWindow = this.#isSelected ? canvas.viewport.getVisibleWindow() : null;
    const views = [this.#openDraft?.view ?? this.#createView(imageWindow)];
    const nextKey = getNextKey();
    if (nextKey) views.push({ ...this.#createView(null), key: nextKey });
    return views;
  }

  /** @returns {ImageView} The view of a window of the open image, or of the whole image if the window is most of it. */
  #createView(imageWindow) {
    const { image, displayQuery } = this.#context.editor;
    const fraction = imageWindow ? (imageWindow[2] * imageWindow[3]) / (image.height * image.width) : 1;
    return { key: image.key, imageWindow: fraction >= MIN_WHOLE_IMAGE_FRACTION ? null : imageWindow, displayQuery };
  }

  /** Add a click or a box to the open draft, or start a draft with it. A prompt outside the image is ignored. */
  #addPrompt(pointerPoints, isAdditive) {
    const visibleWindow = this.#context.canvas.viewport.getVisibleWindow();
    let points = pointerPoints.map((point) => clampToWindow(point, visibleWindow));
    if (points.length === 1 && !containsPoint(visibleWindow, pointerPoints[0])) return;
    if (points.length === 2 && (points[0][0] === points[1][0] || points[0][1] === points[1][1])) {
      // A box without area is a click that slipped, or else lies beside the image.
      if (!containsPoint(visibleWindow, pointerPoints[0])) return;
      points = [points[0]];
    }

    let draft = this.#openDraft;
    if (!draft) {
      if (!isAdditive) return;
      const view = this.#createView(visibleWindow);
      const { image } = this.#context.editor;
      draft = { image, view, prompts: [], answeredPrompts: [], rings: [], committedClassName: null };
      this.#drafts.push(draft);
    }
    // The view stays fixed while the user zooms in to refine the object, and grows if a prompt lies outside it.
    const { imageWindow } = draft.view;
    if (imageWindow && !points.every((point) => containsPoint(imageWindow, point))) {
      draft.view = this.#createView(uniteWindows(imageWindow, visibleWindow));
    }
    this.#setPrompts(draft, [...draft.prompts, { points, isAdditive }]);
    this.#processDrafts();
  }

  /** Replace the prompts of a draft. A draft without any is removed. */
  #setPrompts(draft, prompts) {
    draft.prompts = prompts;
    if (prompts.length === 0) this.#removeDraft(draft);
  }

  #removeDraft(draft) {
    this.#drafts = this.#drafts.filter((otherDraft) => otherDraft !== draft);
  }

  #handleStatusChange() {
    if (this.#client.status.state === "ready" && !this.#hasUsedTool) {
      this.#hasUsedTool = true;
      localStorage.setItem(HAS_USED_TOOL_STORAGE_KEY, "true");
    }
    if (this.isUnavailable) {
      for (const draft of this.#drafts) {
        if (!isAnswered(draft)) this.#revertDraft(draft, "Outlining is off.");
      }
    }
    this.#processDrafts();
  }

  /** Save the committed drafts whose outline has arrived, and request the missing outlines. */
  #processDrafts() {
    for (const draft of this.#drafts) {
      if (draft.committedClassName !== null && isAnswered(draft)) this.#saveDraft(draft);
    }
    this.#context.onChange();
    if (this.#client.status.state === "ready" && !this.#drafts.every(isAnswered)) this.#requestOutline();
  }

  /** Turn a draft into an edit. If its outline is empty, that is reported, and it stays open instead. */
  #saveDraft(draft) {
    const { canvas, onCommit, onFailure } = this.#context;
    const { image, rings, committedClassName: className } = draft;
    draft.committedClassName = null;
    if (rings.length === 0) {
      onFailure(image, "No object was found.");
      return;
    }
    this.#removeDraft(draft);
    // If the class was renamed or merged meanwhile, the server resolves `className`, and the id only sets a color.
    const classId = canvas.classes.findIndex(({ name }) => name === className);
    onCommit({ kind: "paint", class: Math.max(classId, 0), className, rings }, image);
  }

  /** Drop the prompts of a draft that have no answer. If it was committed, report `reason` as a failed edit. */
  #revertDraft(draft, reason) {
    if (draft.committedClassName !== null) this.#context.onFailure(draft.image, reason);
    draft.committedClassName = null;
    this.#setPrompts(draft, draft.answeredPrompts);
  }

  /** Request the outline of the oldest draft whose prompts have changed. */
  #requestOutline = coalesceCalls(async () => {
    const draft = this.#drafts.find((draft) => !isAnswered(draft));
    if (!draft) return;
    const { view, prompts } = draft;
    try {
      const rings = await this.#client.fetchOutline(view, prompts);
      if (rings) Object.assign(draft, { rings, answeredPrompts: prompts });
      // benchmarks/outline_latency.py measures the latency up to this mark.
      performance.mark("outline");
    } catch (error) {
      const reason = error instanceof HttpError ? error.message : "The studio did not respond, so no outline was found.";
      if (draft.committedClassName === null) showToast(reason);
      this.#revertDraft(draft, reason);
    }
    this.#processDrafts();
  });
}

/** @param {Draft} draft */
function isAnswered(draft) {
  return draft.prompts === draft.answeredPrompts;
}

/** Return the closed path around the box with two opposite corners. */
function traceBox([[x1, y1], [x2, y2]]) {
  return [
    [x1, y1],
    [x2, y1],
    [x2, y2],
    [x1, y2],
    [x1, y1],
  ];
}

/** Return the point of an ImageWindow that is nearest to a point. */
function clampToWindow([x, y], [top, left, height, width]) {
  return [clamp(x, left, left + width), clamp(y, top, top + height)];
}

/** Return whether a point is inside an ImageWindow or on its edge. */
function containsPoint([top, left, height, width], [x, y]) {
  return x >= left && x <= left + width && y >= top && y <= top + height;
}

/** @returns {ImageWindow} The smallest window that contains two others. */
function uniteWindows([top1, left1, height1, width1], [top2, left2, height2, width2]) {
  const top = Math.min(top1, top2);
  const left = Math.min(left1, left2);
  return [top, left, Math.max(top1 + height1, top2 + height2) - top, Math.max(left1 + width1, left2 + width2) - left];
}
