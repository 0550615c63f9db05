// A persistent queue of annotation edits. Edits are sent one at a time, in order, and stay in localStorage until the
// server has written them to disk, so neither a page reload nor a server restart loses any.
//
// Stored format: each tab has one entry, with the key `outbox ${sessionId} ${randomUuid}` and a JSON array of
// QueuedEdit as its value. Browsers can hold entries from earlier releases, so fields can only be added.

import { HTTP_BAD_REQUEST, HTTP_CONFLICT, UnsavedEditsError, sendJson } from "./api.js";
import { showToast } from "./dom.js";
import { FailureLog } from "./failure_log.js";
import { coalesceCalls, sleep } from "./scheduling.js";

/** @import { ImageState } from "./api.js" */
/** @import { Point } from "./viewport.js" */

/**
 * @typedef {object} PaintEdit One brush or eraser stroke, or with `rings` one filled shape.
 * @property {"paint"} kind
 * @property {number | null} class The class id, or null for the eraser.
 * @property {number} [width] In image pixels.
 * @property {Point[]} [points] In image coordinates.
 * @property {Point[][]} [rings] In image coordinates. Filled by the even-odd rule.
 */
/** @typedef {{kind: "tag", class: number, present: boolean}} TagEdit Adds or removes an image-level tag. */
/** @typedef {{kind: "fill", class: number}} FillEdit Scribbles the class on every unlabeled pixel. */
/** @typedef {{kind: "accept", prediction: string}} AcceptEdit Saves the prediction with that id as the mask. */
/** @typedef {PaintEdit | FillEdit | TagEdit | AcceptEdit | {kind: "reopen" | "undo" | "redo"}} Edit */

/**
 * An edit with its metadata: `id` makes sending it twice harmless, `key` identifies the image, and `revision` is the
 * annotation revision that it applies to. `className` takes precedence over `class`, since ids change when a class is
 * removed. `serverId` identifies the process that holds the undo history, and `contentDigest` the image file that the
 * user saw.
 * @typedef {Edit & {id: string, key: string, revision: string, imageName?: string, className?: string,
 *   serverId?: string, contentDigest?: string}} QueuedEdit
 */

/**
 * @typedef {object} EditQueueCallbacks
 * @property {(edit: QueuedEdit, image: ImageState) => void} onSaved An edit is on disk. `image` is the new state.
 * @property {(classId: number | null | undefined) => string | undefined} getClassName
 * @property {() => void} onRejected The server found an edit invalid, and it was moved to `failureLog`.
 * @property {() => void} onChange The queue's contents, its `error` or its `failureLog` changed.
 */

const RETRY_DELAY_MS = 1000;
const SAVE_POLL_INTERVAL_MS = 20;
const EDIT_TITLES = {
  paint: "Painting",
  fill: "Fill the rest",
  tag: "Tagging",
  accept: "Accept mask",
  reopen: "Reopen",
  undo: "Undo",
  redo: "Redo",
};

export class EditQueue {
  /** @type {QueuedEdit[]} The unsaved edits, oldest first. */
  edits = [];
  /** @type {(Error & {status?: number}) | null} The error that currently blocks the oldest edit. */
  error = null;
  /** @type {FailureLog} The edits that were dropped without the user's consent. */
  failureLog;

  #callbacks;
  #storageKeyPrefix;
  #storageKey;

  /**
   * @param {string} sessionId
   * @param {EditQueueCallbacks} callbacks
   */
  constructor(sessionId, callbacks) {
    this.#callbacks = callbacks;
    this.#storageKeyPrefix = `outbox ${sessionId} `;
    this.#storageKey = this.#storageKeyPrefix + crypto.randomUUID();
    this.failureLog = new FailureLog(sessionId, callbacks.onChange);
    addEventListener("beforeunload", (event) => {
      if (this.edits.length > 0 && this.error) event.preventDefault();
    });
  }

  /** Whether the oldest edit conflicts with a change from another tab or program. Other errors are retried. */
  get hasConflict() {
    return this.error?.status === HTTP_CONFLICT;
  }

  /** Add an edit that was not applied to `failureLog`. */
  reportFailure({ kind, key, imageName = "an image" }, reason) {
    this.failureLog.addFailure({ key, message: `${EDIT_TITLES[kind]} on ${imageName} failed. ${reason}` });
  }

  /** Resolve once the queue is empty. Reject with an `UnsavedEditsError` if an error blocks it. */
  async waitUntilSaved() {
    while (this.edits.length > 0) {
      if (this.error) throw new UnsavedEditsError("Some changes are not saved yet. Try again once they are.");
      await sleep(SAVE_POLL_INTERVAL_MS);
    }
  }

  /**
   * Lock this tab's storage entry, and take over the entries of other tabs once those are closed.
   * Each tab holds a Web Lock that is named after its entry, and the browser releases it when the tab closes.
   */
  async startRecovery() {
    await acquirePermanentLock(this.#storageKey);
    for (const storageKey of Object.keys(localStorage)) {
      if (storageKey.startsWith(this.#storageKeyPrefix)) {
        navigator.locks.request(storageKey, () => this.#recoverEdits(storageKey));
      }
    }
  }

  /**
   * Queue an edit, and start sending it.
   * @param {ImageState} image The state that the user saw when making the edit.
   * @param {Edit} edit
   */
  addEdit(image, edit) {
    const { key, revision, serverId, contentDigest, name: imageName } = image;
    const className = this.#callbacks.getClassName(edit.class);
    this.edits.push({ className, contentDigest, ...edit, id: crypto.randomUUID(), key, revision, serverId, imageName });
    this.#persistEdits();
    this.#sendEdits();
  }

  /** @returns {QueuedEdit[]} The unsaved edits of one image, oldest first. */
  getPendingEdits(imageKey) {
    return this.edits.filter((edit) => edit.key === imageKey);
  }

  /** Unblock the queue by dropping all unsaved edits of one image. */
  discardEdits(imageKey) {
    this.edits = this.edits.filter((edit) => edit.key !== imageKey);
    this.#resumeSending();
  }

  /**
   * Resolve a conflict by applying an image's unsaved strokes and tags to its current revision.
   * Its other edits fail, because undoing or accepting would act on changes that this tab has not shown.
   * @param {ImageState} image The current state on the server.
   */
  rebaseEdits(image) {
    for (const edit of this.getPendingEdits(image.key)) {
      edit.revision = image.revision;
      if (["paint", "tag"].includes(edit.kind)) continue;
      this.#removeEdit(edit);
      this.reportFailure(edit, "Its labels were changed in another tab or program.");
    }
    this.#resumeSending();
  }

  /** Clear the error, persist the queue and send it again. */
  #resumeSending() {
    this.error = null;
    this.#persistEdits();
    this.#sendEdits();
  }

  /** Move the edits in the storage entry of a closed tab into this queue. */
  #recoverEdits(storageKey) {
    const edits = JSON.parse(localStorage.getItem(storageKey) ?? "[]");
    if (edits.length > 0) {
      this.edits.push(...edits);
      this.#persistEdits();
      this.#sendEdits();
    }
    localStorage.removeItem(storageKey);
  }

  /** Write the queue to localStorage, and report the change. */
  #persistEdits() {
    try {
      if (this.edits.length > 0) localStorage.setItem(this.#storageKey, JSON.stringify(this.edits));
      else localStorage.removeItem(this.#storageKey);
    } catch {
      showToast("The browser's storage is full. Keep this tab open until it says Saved.");
    }
    this.#callbacks.onChange();
  }

  /** Send edits until the queue is empty or a conflict needs the user's decision. */
  #sendEdits = coalesceCalls(async () => {
    while (this.edits.length > 0 && !this.hasConflict) {
      const [edit] = this.edits;
      let image;
      try {
        image = await sendJson("POST", `images/${edit.key}/edits`, edit);
      } catch (error) {
        const wasDiscarded = edit !== this.edits[0];
        if (!wasDiscarded) await this.#handleFailure(edit, error);
        continue;
      }
      this.#handleSuccess(edit, image);
    }
  });

  /** Remove a saved edit, and point the edits that were based on the same revision at the new one. */
  #handleSuccess(edit, image) {
    this.#removeEdit(edit);
    for (const laterEdit of this.getPendingEdits(edit.key)) {
      if (laterEdit.revision === edit.revision) laterEdit.revision = image.revision;
    }
    this.#callbacks.onSaved(edit, image);
    this.#persistEdits();
  }

  /** Fail an invalid edit. Keep it after any other error, whose cause (such as a corrupt file) can be temporary. */
  async #handleFailure(edit, error) {
    if (error.status === HTTP_BAD_REQUEST) {
      this.#callbacks.onRejected();
      this.#removeEdit(edit);
      // An undo of the failed edit has nothing left to do, and would undo the edit before it.
      const [nextEdit] = this.getPendingEdits(edit.key);
      if (nextEdit?.kind === "undo" && edit.kind !== "undo") this.#removeEdit(nextEdit);
      else this.reportFailure(edit, error.message);
      this.#persistEdits();
      return;
    }
    this.error = error;
    this.#callbacks.onChange();
    if (!this.hasConflict) await sleep(RETRY_DELAY_MS);
  }

  #removeEdit(edit) {
    this.edits = this.edits.filter((otherEdit) => otherEdit !== edit);
    this.error = null;
  }
}

/** Acquire a Web Lock that is held until this tab closes. The promise resolves once the lock is granted. */
function acquirePermanentLock(name) {
  return new Promise((resolve) => {
    navigator.locks.request(name, () => {
      resolve();
      // A lock is held until the promise from its callback settles, which this one never does.
      return new Promise(() => {});
    });
  });
}
