// The polygon tool: each click adds a vertex, and vertices can be dragged until the polygon is committed.

/** @import { FrameRenderer } from "./renderer.js" */
/** @import { ShapeTool, ShapeToolContext } from "./shape_tools.js" */
/** @import { Point } from "./viewport.js" */

const MIN_VERTEX_COUNT = 3;
/** A press within this distance of a vertex, in CSS pixels, refers to that vertex. */
const VERTEX_HIT_RADIUS_PX = 6;

/** @implements {ShapeTool} */
export class PolygonTool {
  #context;
  /** @type {Map<string, Point[]>} */
  #verticesByImageKey = new Map();
  /** @type {{index: number, closesPolygon: boolean} | null} The vertex under the pressed pointer. */
  #gesture = null;

  /** @param {ShapeToolContext} context */
  constructor(context) {
    this.#context = context;
  }

  get hasDraft() {
    return this.#vertices.length > 0;
  }

  get canCommit() {
    return this.#vertices.length >= MIN_VERTEX_COUNT;
  }

  get hint() {
    if (!this.hasDraft) return "Click each corner of the area.";
    return this.canCommit ? "Click the first corner to finish. Drag a corner to move it." : "Click the next corner.";
  }

  /** Grab the vertex at `point`, or add one. */
  startGesture(point) {
    const vertices = this.#vertices;
    const hitRadius = VERTEX_HIT_RADIUS_PX / this.#context.canvas.viewport.scale;
    const index = vertices.findIndex(([x, y]) => Math.hypot(x - point[0], y - point[1]) <= hitRadius);
    const closesPolygon = this.canCommit && index === 0;
    this.#gesture = { index: index < 0 ? vertices.length : index, closesPolygon };
    if (index < 0) this.#setVertices([...vertices, point]);
  }

  dragTo(point) {
    if (!this.#gesture) return;
    this.#gesture.closesPolygon = false;
    this.#setVertices(this.#vertices.with(this.#gesture.index, point));
  }

  endGesture() {
    if (this.#gesture?.closesPolygon) this.commitDraft();
    this.cancelGesture();
  }

  cancelGesture() {
    this.#gesture = null;
  }

  handleRightClick() {
    this.undoStep();
  }

  /** Finish the polygon. If the first click has already closed it, remove the vertex that the second one added. */
  handleDoubleClick() {
    if (this.canCommit) this.commitDraft();
    else if (this.#vertices.length === 1) this.discardDraft();
  }

  commitDraft() {
    const { canvas, onCommit } = this.#context;
    const rings = [this.#vertices];
    this.discardDraft();
    onCommit({ kind: "paint", class: canvas.selectedClassId, rings });
  }

  undoStep() {
    this.cancelGesture();
    this.#setVertices(this.#vertices.slice(0, -1));
  }

  discardDraft() {
    this.cancelGesture();
    this.#setVertices([]);
  }

  /**
   * Draw the polygon as it would be committed, the edge to the pointer, and the vertices.
   * @param {FrameRenderer} renderer
   */
  render(renderer, color) {
    if (!this.hasDraft) return;
    const vertices = this.#vertices;
    const pointer = this.#context.canvas.hoveredImagePoint;
    renderer.drawDraft([vertices], color);
    if (pointer && !this.#gesture) renderer.drawGuide([vertices.at(-1), pointer]);
    for (const vertex of vertices) renderer.drawMarker(vertex, color);
  }

  /** @returns {Point[]} The draft of the open image. */
  get #vertices() {
    return this.#verticesByImageKey.get(this.#context.editor.image?.key) ?? [];
  }

  #setVertices(vertices) {
    this.#verticesByImageKey.set(this.#context.editor.image.key, vertices);
    this.#context.onChange();
  }
}
