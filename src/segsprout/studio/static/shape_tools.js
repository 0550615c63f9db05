// The tools that label a whole area at once, "outline" and "polygon": selects the active one, and shows its bar.
//
// Each tool edits a draft, which becomes one paint edit when it is committed. Drafts are kept by image, so neither
// another tool nor another image discards one, and none can be committed to another image.

import { SCRIBBLE_LAYER } from "./canvas.js";
import { createElement, getElement, setText } from "./dom.js";
import { OutlineTool } from "./outline_tool.js";
import { PolygonTool } from "./polygon_tool.js";

/** @import { ImageState } from "./api.js" */
/** @import { AnnotationCanvas } from "./canvas.js" */
/** @import { FillEdit, PaintEdit } from "./edit_queue.js" */
/** @import { Editor } from "./editor.js" */
/** @import { FrameRenderer } from "./renderer.js" */
/** @import { Point } from "./viewport.js" */

/**
 * @typedef {object} ShapeTool Points are in image coordinates.
 * @property {boolean} hasDraft Whether the open image has a draft.
 * @property {boolean} canCommit
 * @property {string} hint What the user can do next.
 * @property {(point: Point) => void} startGesture The primary button was pressed.
 * @property {(point: Point) => void} dragTo The pointer has moved farther than in a click.
 * @property {(isShiftHeld: boolean) => void} endGesture
 * @property {() => void} cancelGesture
 * @property {(point: Point) => void} handleRightClick
 * @property {() => void} [handleDoubleClick] Called after the gestures of both clicks.
 * @property {() => void} commitDraft
 * @property {() => void} undoStep Remove the last click from the draft.
 * @property {() => void} discardDraft
 * @property {(renderer: FrameRenderer, color?: string) => void} render
 */

/**
 * @typedef {object} ShapeToolContext
 * @property {AnnotationCanvas} canvas
 * @property {Editor} editor
 * @property {(edit: PaintEdit | FillEdit, image?: ImageState) => void} onCommit Saves an edit of `image`, by default
 *   the open one.
 * @property {(image: ImageState, reason: string) => void} onFailure A committed draft cannot be saved.
 * @property {() => void} onWaitingCountChange
 * @property {() => string | undefined} getNextKey The image that is likely to be opened next.
 * @property {() => void} onChange A draft or a hint has changed.
 */

const FILL_TITLE =
  "Give every unlabelled pixel the selected class. The image then has a complete mask, which the estimate can use.";

export class ShapeTools {
  /** The number of committed drafts that wait for their outline. */
  waitingCount = 0;
  /** @type {"outline" | "polygon" | null} Null for the brush and the eraser. Panning does not change it. */
  activeToolName = null;

  #canvas;
  #editor;
  #tools;
  #onWaitingCountChange;
  #hint = createElement("span", { role: "status" });
  #commitButton = createBarButton("Apply", "Enter", () => this.commitDraft(), "primary");
  #discardButton = createBarButton("Cancel", "Esc", () => this.discardDraft());
  #retryButton = createElement("button", { onclick: () => this.#tools.outline.retryLoading() }, "Try again");
  #fillButton = createElement("button", { className: "single-click", title: FILL_TITLE }, "Fill the rest");
  #bar = createElement("div", { id: "shape-bar", hidden: true });

  /** @param {Omit<ShapeToolContext, "onChange">} context */
  constructor(context) {
    this.#canvas = context.canvas;
    this.#editor = context.editor;
    this.#onWaitingCountChange = context.onWaitingCountChange;
    this.#fillButton.onclick = () => context.onCommit({ kind: "fill", class: this.#canvas.selectedClassId });
    const toolContext = { ...context, onChange: () => this.#render() };
    this.#tools = { outline: new OutlineTool(toolContext), polygon: new PolygonTool(toolContext) };
    this.#bar.append(this.#hint, this.#retryButton, this.#fillButton, this.#discardButton, this.#commitButton);
    getElement("viewport").append(this.#bar);
    this.#canvas.shapeTools = this;
  }

  /** @returns {ShapeTool | null} */
  get activeTool() {
    return this.#tools[this.activeToolName] ?? null;
  }

  /** Follow a change of the selected tool, the open image or the viewport. */
  update() {
    const previousTool = this.activeTool;
    const toolName = this.#canvas.tool;
    if (toolName !== "pan") this.activeToolName = toolName in this.#tools ? toolName : null;
    if (previousTool !== this.activeTool) previousTool?.cancelGesture();
    this.#tools.outline.update(this.activeTool === this.#tools.outline);
    if (previousTool || this.activeTool) this.#render();
  }

  /** Give the draft the selected class. Returns whether there is a draft, which takes precedence for the Enter key. */
  commitDraft() {
    if (!this.#hasDraft) return false;
    if (this.activeTool.canCommit) this.activeTool.commitDraft();
    return true;
  }

  /** Remove the draft's last click. Returns whether there is a draft, which takes precedence for Undo. */
  undoStep() {
    if (!this.#hasDraft) return false;
    this.activeTool.undoStep();
    return true;
  }

  discardDraft() {
    this.activeTool?.cancelGesture();
    if (this.#hasDraft) this.activeTool.discardDraft();
  }

  /** Whether the selected tool has a draft on the open image, which is not being left. */
  get #hasDraft() {
    return this.#editor.isLoaded && Boolean(this.activeTool?.hasDraft);
  }

  /** Whether the open image has no mask, no draft of either tool, and no unsaved fill. */
  get #canFill() {
    const { image, isLoaded, pendingEdits } = this.#editor;
    const hasAnyDraft = Object.values(this.#tools).some((tool) => tool.hasDraft);
    const isFilling = pendingEdits.some(({ kind }) => kind === "fill");
    return isLoaded && !image.hasMask && !hasAnyDraft && !isFilling && this.#canvas.selectedClassId !== null;
  }

  #render() {
    const { waitingCount } = this.#tools.outline;
    if (waitingCount !== this.waitingCount) {
      this.waitingCount = waitingCount;
      this.#onWaitingCountChange();
    }
    const tool = this.activeTool;
    this.#fillButton.hidden = !this.#canFill;
    this.#canvas.requestRedraw([SCRIBBLE_LAYER]);
    this.#bar.hidden = !tool;
    this.#commitButton.hidden = !this.#hasDraft;
    this.#discardButton.hidden = !this.#hasDraft;
    if (!tool) return;
    setText(this.#hint, tool.hint);
    this.#commitButton.disabled = !tool.canCommit;
    const isUnavailable = tool === this.#tools.outline && tool.isUnavailable;
    this.#retryButton.hidden = !isUnavailable;
    this.#bar.toggleAttribute("data-unavailable", isUnavailable);
  }
}

function createBarButton(label, key, onclick, className = "") {
  return createElement("button", { onclick, className, ariaLabel: label }, label, createElement("kbd", {}, key));
}
