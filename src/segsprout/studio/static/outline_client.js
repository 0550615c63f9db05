// The client of outline_routes.py: tracks the state of the model, and requests prefetches and outlines.

import { sendJson } from "./api.js";
import { coalesceCalls, sleep } from "./scheduling.js";

/** @import { ImageWindow, Point } from "./viewport.js" */

/**
 * @typedef {object} OutlinerStatus
 * @property {"idle" | "loading" | "ready" | "failed"} state
 * @property {number | null} [downloadFraction] From 0 to 1 while the weights are being downloaded.
 * @property {string} [errorMessage]
 */

/**
 * @typedef {object} ImageView The pixels that the model sees.
 * @property {string} key
 * @property {ImageWindow | null} imageWindow Null for the whole image.
 * @property {string} displayQuery
 */

/**
 * @typedef {object} Prompt
 * @property {Point[]} points One for a click, or two opposite corners of a box, in image coordinates.
 * @property {boolean} isAdditive
 */

const LOADING_POLL_INTERVAL_MS = 150;
const RECONNECT_DELAY_MS = 1000;

export class OutlineClient {
  /** @type {OutlinerStatus} */
  status = { state: "idle" };

  #onStatusChange;
  /** @type {ImageView[]} */
  #views = [];
  #shouldRetry = false;

  /** @param {() => void} onStatusChange */
  constructor(onStatusChange) {
    this.#onStatusChange = onStatusChange;
  }

  /**
   * Have the server load the model, and encode `views` in this order.
   * @param {ImageView[]} views
   */
  prefetchViews(views) {
    this.#views = views;
    this.#sendPrefetch();
  }

  /** Load the model again after a failure. */
  retryLoading() {
    this.#shouldRetry = true;
    this.#setStatus({ state: "loading" });
    this.#sendPrefetch();
  }

  /**
   * @param {ImageView} view
   * @param {Prompt[]} prompts
   * @returns {Promise<Point[][] | null>} The rings, or null if a restarted server has to load the model first.
   */
  async fetchOutline(view, prompts) {
    const { rings } = await sendJson("POST", "outliner/outline", { view: formatView(view), prompts });
    if (!rings) {
      this.#setStatus({ state: "loading" });
      this.#sendPrefetch();
    }
    return rings;
  }

  /** Send the views, and repeat that as a poll until the model is loaded or has failed. */
  #sendPrefetch = coalesceCalls(async () => {
    const body = { views: this.#views.map(formatView), retry: this.#shouldRetry };
    this.#shouldRetry = false;
    let delay = LOADING_POLL_INTERVAL_MS;
    try {
      this.#setStatus(await sendJson("POST", "outliner/prefetch", body));
    } catch {
      // The header shows that the server is unreachable.
      delay = RECONNECT_DELAY_MS;
    }
    if (["ready", "failed"].includes(this.status.state)) return;
    await sleep(delay);
    this.#sendPrefetch();
  });

  #setStatus(status) {
    this.status = status;
    this.#onStatusChange();
  }
}

/**
 * Return the parameters with which the page requests the same pixels as a preview.
 * @param {ImageView} view
 */
function formatView({ key, imageWindow, displayQuery }) {
  return { ...Object.fromEntries(new URLSearchParams(displayQuery)), key, window: imageWindow?.join() };
}
