// The user's actions on annotations. They all pass through here, so that none reaches an image that is being left.

import { fetchJson, getErrorMessage } from "./api.js";
import { SCRIBBLE_LAYER } from "./canvas.js";
import { showToast } from "./dom.js";
import { DOUBLE_CLICK_MS } from "./double_click.js";

/** @import { ImageState } from "./api.js" */
/** @import { AnnotationCanvas } from "./canvas.js" */
/** @import { Edit, EditQueue } from "./edit_queue.js" */
/** @import { Editor } from "./editor.js" */

/**
 * @typedef {object} EditCommandCallbacks
 * @property {(key: string) => void} openImage
 * @property {() => void} openNextImage
 * @property {() => void} onChange A public field has changed.
 */

export class EditCommands {
  /** Whether a mask was just accepted or reopened. A repeated press would then act on a mask that nobody has seen. */
  isAcceptLocked = false;
  /** The number of edits that wait for the state of an image that is not on the canvas. */
  deferredCount = 0;

  #canvas;
  #editor;
  #editQueue;
  #callbacks;
  #lastDeferredEdit = Promise.resolve();

  /**
   * @param {AnnotationCanvas} canvas
   * @param {Editor} editor
   * @param {EditQueue} editQueue
   * @param {EditCommandCallbacks} callbacks
   */
  constructor(canvas, editor, editQueue, callbacks) {
    this.#canvas = canvas;
    this.#editor = editor;
    this.#editQueue = editQueue;
    this.#callbacks = callbacks;
  }

  /**
   * Queue an edit of the open image. It is refused while another image is loading, and painting also on an edited mask.
   * @param {Edit} edit
   */
  submitEdit(edit) {
    const editor = this.#editor;
    if (!editor.isLoaded) {
      showToast("The image is not open yet, so nothing was changed.");
    } else if (edit.kind === "paint" && editor.image.hasEditedMask) {
      showToast(
        "Strokes have no effect on an edited mask. Continue in the other program, or move its file out of masks/.",
      );
    } else {
      editor.submitEdit(edit);
    }
    this.#canvas.requestRedraw([SCRIBBLE_LAYER]);
  }

  /** Add or remove a tag of the requested image, even if it is still loading. */
  toggleTag(classId) {
    const className = this.#canvas.classes[classId]?.name;
    const key = this.#editor.requestedKey;
    if (className === undefined || !key) return;
    const edit = { kind: "tag", class: classId, className };
    if (this.#editor.isLoaded && this.deferredCount === 0) {
      this.submitEdit({ ...edit, present: !this.#editor.tags.has(classId) });
      return;
    }
    this.#deferEdit(key, edit, () => this.#submitDeferredTag(key, edit));
  }

  /**
   * Queue a shape that the user applied on `image`, who may have opened another image while it was computed.
   * @param {ImageState} image
   * @param {Edit} edit
   */
  submitShape(image, edit) {
    const { key, contentDigest, name: imageName } = image;
    if (this.#editor.isLoaded && this.#editor.image.key === key) {
      this.submitEdit({ ...edit, contentDigest });
      return;
    }
    this.#deferEdit(key, { ...edit, imageName }, async () => {
      this.#editQueue.addEdit(await this.#fetchSavedImage(key), { ...edit, contentDigest });
    });
  }

  /**
   * Like `acceptMask`, but an image that has a mask from any source is left as it is. Stepping through hand-drawn masks
   * would otherwise replace them by accepted ones, which the accuracy estimate cannot use.
   */
  acceptOrSkipMask() {
    if (this.#editor.isLoaded && this.#editor.image.hasMask) this.#callbacks.openNextImage();
    else this.acceptMask();
  }

  /** Save the prediction as the image's mask, unless it has an accepted or edited one, and open the next image. */
  acceptMask() {
    const editor = this.#editor;
    const { image } = editor;
    if (!editor.isLoaded) return;
    if (image.hasAcceptedMask || image.hasEditedMask) {
      this.#callbacks.openNextImage();
    } else if (editor.canAcceptMask && !this.isAcceptLocked) {
      this.#lockAccepting();
      this.submitEdit({ kind: "accept", prediction: editor.prediction.id });
      this.#callbacks.openNextImage();
      if (editor.requestedKey !== image.key) editor.lastAcceptedImage = image;
    }
  }

  reopenMask() {
    if (this.isAcceptLocked) return;
    this.#lockAccepting();
    this.submitEdit({ kind: "reopen" });
  }

  /** Undo the last edit. Directly after a mask was accepted, return to that image and undo the acceptance. */
  undoEdit() {
    const { lastAcceptedImage, image } = this.#editor;
    if (lastAcceptedImage) {
      this.#editQueue.addEdit(lastAcceptedImage, { kind: "undo" });
      this.#callbacks.openImage(lastAcceptedImage.key);
    } else if (image?.undoCount || this.#editor.pendingEdits.length > 0) {
      this.submitEdit({ kind: "undo" });
    }
  }

  redoEdit() {
    if (this.#editor.image?.redoCount || this.#editor.pendingEdits.length > 0) this.submitEdit({ kind: "redo" });
  }

  /** Apply the edits that are blocked by a conflict on top of the other tab's changes. */
  async reapplyBlockedEdits() {
    this.#editQueue.rebaseEdits(await fetchJson(`images/${this.#editQueue.edits[0].key}`));
    this.restoreSavedState();
  }

  /** Drop all queued edits of the image whose edit is first in the queue. */
  discardBlockedEdits() {
    this.#editQueue.discardEdits(this.#editQueue.edits[0].key);
    this.restoreSavedState();
  }

  /** Show the open image as the server has it, after edits were dropped from the queue. */
  restoreSavedState() {
    this.#editor.lastAcceptedImage = null;
    this.#editor.refreshImageState();
  }

  #lockAccepting() {
    this.isAcceptLocked = true;
    setTimeout(() => {
      this.isAcceptLocked = false;
      this.#callbacks.onChange();
    }, DOUBLE_CLICK_MS);
  }

  /** Call `submit` after the earlier deferred edits. Until it has finished, `edit` counts as unsaved. */
  #deferEdit(key, edit, submit) {
    this.#editor.lastAcceptedImage = null;
    this.deferredCount++;
    this.#callbacks.onChange();
    this.#lastDeferredEdit = this.#lastDeferredEdit
      .then(submit)
      .catch((error) => this.#editQueue.reportFailure({ ...edit, key }, getErrorMessage(error)))
      .finally(() => {
        this.deferredCount--;
        this.#callbacks.onChange();
      });
  }

  /** Fetch an image's state once the queue is empty. An edit that is saved during the fetch would outdate it. */
  async #fetchSavedImage(key) {
    await this.#editQueue.waitUntilSaved();
    return fetchJson(`images/${key}`);
  }

  /** Toggle a tag of image `key`, which the user may have left again before it was loaded. */
  async #submitDeferredTag(key, edit) {
    const image = await this.#fetchSavedImage(key);
    if (this.#editor.image?.key === key && this.#editor.isLoaded) {
      this.submitEdit({ ...edit, present: !this.#editor.tags.has(edit.class) });
    } else {
      this.#editQueue.addEdit(image, { ...edit, present: !image.tags.includes(edit.class) });
    }
  }
}
