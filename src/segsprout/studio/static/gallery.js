// The gallery: a virtualized grid of thumbnails. Only the visible tiles exist in the DOM, so a list can be of any length.

import { fetchBitmap, fetchJson } from "./api.js";
import {
  bindButtonGroup,
  createElement,
  createIcon,
  getElement,
  setFileName,
  setIcon,
  setPressedButton,
  setText,
} from "./dom.js";
import { clamp, formatCount, formatPercentage } from "./numbers.js";
import { coalesceCalls } from "./scheduling.js";

/** @import { ImageSummary } from "./api.js" */

/**
 * @typedef {object} GalleryCallbacks
 * @property {(key: string | undefined) => void} onOpen An image is to be opened. The key is undefined for an empty list.
 * @property {() => void} onListLoaded
 * @property {() => void} onNewTiles Tiles were created, and need a call to `updateTiles`.
 */

const TILE_WIDTH_PX = 125;
const TILE_HEIGHT_PX = 112;
/** Browsers cannot lay out elements that are much taller. Longer lists get more columns. */
const MAX_GRID_HEIGHT_PX = 15e6;
const EMPTY_LIST_MESSAGES = {
  suggested: "There are no more images to suggest.",
  review: "Once a model is trained, the most uncertain images are listed here.",
  labeled: "No image has labels yet.",
  all: "",
};

/** The button that shows one image's thumbnail, name and annotation type. */
class Tile {
  #key;
  #canvas = createElement("canvas");
  #badge = createIcon("mask");
  #caption = createElement("span", { className: "file-name" });
  /** @type {ImageSummary | undefined} */
  #summary;
  /** @type {string | undefined} Undefined until a thumbnail has been fetched. */
  #thumbnailVersion;

  constructor(key, onclick) {
    this.#key = key;
    this.element = createElement("button", { className: "tile", onclick }, this.#canvas, this.#badge, this.#caption);
  }

  /** @param {ImageSummary} summary */
  showSummary(summary) {
    if (JSON.stringify(summary) === JSON.stringify(this.#summary)) return;
    this.#summary = summary;
    this.element.title = summary.name;
    this.element.ariaLabel = summary.name;
    setFileName(this.#caption, summary.caption);
    if (summary.annotationType) {
      this.#badge.dataset.annotationType = summary.annotationType;
      setIcon(this.#badge, summary.annotationType);
    } else {
      delete this.#badge.dataset.annotationType;
    }
  }

  /** Fetch the thumbnail if its version or the display settings have changed. A failed fetch is not retried. */
  async refreshThumbnail(displayQuery, classRevision) {
    if (!this.#summary || !this.element.isConnected) return;
    const version = [this.#summary.thumbnailVersion, this.#summary.fileVersion, displayQuery, classRevision].join();
    if (version === this.#thumbnailVersion) return;
    const path = `images/${this.#key}/thumbnail${displayQuery && `?${displayQuery}`}`;
    const bitmap = await fetchBitmap(path).catch(() => null);
    this.#thumbnailVersion = version;
    if (!bitmap) return;
    this.#canvas.width = bitmap.width;
    this.#canvas.height = bitmap.height;
    this.#canvas.getContext("2d").drawImage(bitmap, 0, 0);
  }
}

export class Gallery {
  /** The list that is shown: "suggested", "review", "labeled" or "all". */
  listName = "all";
  /** @type {string[]} The keys of the images in that list or, with a search text, of all images that match it. */
  imageKeys = [];
  /** The display settings and the class table that thumbnails are rendered with, from the next `updateTiles` on. */
  displayQuery = "";
  classRevision = "";

  #callbacks;
  #scrollContainer = getElement("gallery");
  #grid = getElement("tiles");
  #searchInput = getElement("search");
  /** @type {Map<string, Tile>} The visible tiles, by image key. */
  #tiles = new Map();
  #selectedKey = null;
  #listDescription = "";
  /** @type {number | null} From 0 to 1 while the server computes suggestions. */
  #suggestionProgress = null;
  /** The list that was requested last. It differs from `listName` while loading. */
  #requestedListName = "all";
  #latestRequestId = 0;
  /** @type {Record<string, string> | null} The server's revision of each list, as of the last poll. */
  #listRevisions = null;
  /** @type {Set<string>} The images that were opened in the review list, the most recent last. */
  #reviewedKeys = new Set();
  /** @type {string[]} The order of Previous and Next. It differs from `imageKeys` after a new ranking. */
  #navigationKeys = [];

  /** @param {GalleryCallbacks} callbacks */
  constructor(callbacks) {
    this.#callbacks = callbacks;
    bindButtonGroup(getElement("lists"), "list", async (listName) => {
      this.#searchInput.value = "";
      this.#reviewedKeys.clear();
      await this.loadList(listName);
      if (listName === "review") callbacks.onOpen(this.imageKeys[0]);
      else this.selectImage(this.#selectedKey);
    });
    this.#searchInput.oninput = () => this.loadList(this.#requestedListName);
    this.#searchInput.onkeydown = async (event) => {
      if (event.key === "Escape") this.#searchInput.blur();
      if (event.key !== "Enter" || event.isComposing) return;
      await this.loadList(this.#requestedListName);
      callbacks.onOpen(this.imageKeys[0]);
    };
    this.#scrollContainer.onscroll = () => this.#layOutTiles();
    new ResizeObserver(() => this.#layOutTiles()).observe(this.#scrollContainer);
  }

  get visibleKeys() {
    return [...this.#tiles.keys()];
  }

  get isSearching() {
    return this.#searchInput.value.trim() !== "";
  }

  /** The index of the selected image in the list, or -1 if the list does not contain it. */
  get selectedIndex() {
    return this.imageKeys.indexOf(this.#selectedKey);
  }

  /** @returns {string | undefined} The key before the selected one. */
  get previousKey() {
    return this.#navigationKeys[this.#navigationKeys.indexOf(this.#selectedKey) - 1];
  }

  /** @returns {string | undefined} The key after the selected one, or the first key if that is not in the list. */
  get nextKey() {
    return this.#navigationKeys[this.#navigationKeys.indexOf(this.#selectedKey) + 1];
  }

  /** Fetch and show a list. Its order is fixed until the next call, so that stepping through it skips no image. */
  async loadList(listName, { isRefresh = false } = {}) {
    const requestId = ++this.#latestRequestId;
    this.#requestedListName = listName;
    const query = new URLSearchParams({ search: this.#searchInput.value });
    const { keys, description } = await fetchJson(`lists/${listName}?${query}`);
    if (requestId !== this.#latestRequestId) return;
    this.listName = listName;
    this.imageKeys = keys;
    this.#navigationKeys = isRefresh && listName === "review" ? this.#moveReviewedKeysToFront(keys) : keys;
    this.#listDescription = description;
    setPressedButton(getElement("lists"), "list", listName);
    if (!isRefresh) this.#scrollContainer.scrollTop = 0;
    this.#renderDescription();
    this.#layOutTiles();
    this.#callbacks.onListLoaded();
  }

  /**
   * Refetch the current list if it has changed on the server, unless another one is loading.
   * @param {Record<string, string>} listRevisions By list name.
   * @param {boolean} hasModel Before the first run, the review list fills up once there is a model.
   */
  async synchronizeList(listRevisions, hasModel) {
    const { listName } = this;
    const isFirstPoll = this.#listRevisions === null;
    const isFillingUp = listName === "review" && hasModel && this.imageKeys.length === 0;
    const hasChanged = listRevisions[listName] !== this.#listRevisions?.[listName];
    if ((hasChanged || isFillingUp) && this.#requestedListName === listName) {
      await this.loadList(listName, { isRefresh: !isFirstPoll });
      if (isFirstPoll) this.selectImage(this.#selectedKey);
    }
    this.#listRevisions = listRevisions;
  }

  /** Highlight an image's tile, and scroll as little as necessary to show it. */
  selectImage(key) {
    this.#selectedKey = key;
    if (this.listName === "review") {
      this.#reviewedKeys.delete(key);
      this.#reviewedKeys.add(key);
    }
    const index = this.selectedIndex;
    if (index >= 0) {
      const { scrollTop, clientHeight } = this.#scrollContainer;
      const tileTop = Math.floor(index / this.#getColumnCount()) * TILE_HEIGHT_PX;
      this.#scrollContainer.scrollTop = clamp(scrollTop, tileTop + TILE_HEIGHT_PX - clientHeight, tileTop);
    }
    this.#layOutTiles();
  }

  /** @param {Record<string, ImageSummary>} summaries By image key. */
  updateTiles(summaries) {
    for (const [key, summary] of Object.entries(summaries)) this.#tiles.get(key)?.showSummary(summary);
    this.#refreshThumbnails();
  }

  /** @param {number | null} progress From 0 to 1, or null if the server is not computing suggestions. */
  setSuggestionProgress(progress) {
    this.#suggestionProgress = progress;
    this.#renderDescription();
  }

  /** Order a new ranking so that Next leads to its best unreviewed image, and Previous to the reviewed ones. */
  #moveReviewedKeysToFront(rankedKeys) {
    return [...this.#reviewedKeys, ...rankedKeys.filter((key) => !this.#reviewedKeys.has(key))];
  }

  /** Update the line above the grid and the button below it. */
  #renderDescription() {
    const isSuggesting = this.listName === "suggested" && this.#suggestionProgress !== null;
    let description;
    if (this.isSearching && this.imageKeys.length === 0) description = "No image has that in its name.";
    else if (isSuggesting && !this.isSearching)
      description = `Selecting images to label… ${this.#suggestionProgress ? formatPercentage(this.#suggestionProgress) : ""}`;
    else if (this.imageKeys.length > 0)
      description = this.#listDescription || formatCount(this.imageKeys.length, "image");
    else description = EMPTY_LIST_MESSAGES[this.listName];
    setText(getElement("list-description"), description);
    getElement("suggest-more").hidden = this.listName !== "suggested" || this.isSearching;
    getElement("suggest-more").disabled = isSuggesting;
  }

  #getColumnCount() {
    const fittingColumnCount = Math.floor(this.#scrollContainer.clientWidth / TILE_WIDTH_PX);
    const minColumnCount = Math.ceil((this.imageKeys.length * TILE_HEIGHT_PX) / MAX_GRID_HEIGHT_PX);
    return Math.max(fittingColumnCount, minColumnCount, 1);
  }

  /** Create and position the tiles of the visible rows, and remove all others. */
  #layOutTiles() {
    const { scrollTop, clientHeight } = this.#scrollContainer;
    const columnCount = this.#getColumnCount();
    this.#grid.style.height = `${Math.ceil(this.imageKeys.length / columnCount) * TILE_HEIGHT_PX}px`;
    const firstRow = Math.floor(scrollTop / TILE_HEIGHT_PX);
    const endRow = Math.ceil((scrollTop + clientHeight) / TILE_HEIGHT_PX);
    const visibleKeys = this.imageKeys.slice(firstRow * columnCount, endRow * columnCount);

    const previousTiles = this.#tiles;
    this.#tiles = new Map();
    for (const key of visibleKeys) {
      this.#tiles.set(key, previousTiles.get(key) ?? new Tile(key, () => this.#callbacks.onOpen(key)));
    }
    for (const [key, tile] of previousTiles) {
      if (!this.#tiles.has(key)) tile.element.remove();
    }
    for (const [index, key] of visibleKeys.entries()) {
      const { element } = this.#tiles.get(key);
      element.ariaCurrent = String(key === this.#selectedKey);
      element.style.top = `${(firstRow + Math.floor(index / columnCount)) * TILE_HEIGHT_PX}px`;
      element.style.left = `${((index % columnCount) * 100) / columnCount}%`;
      element.style.width = `${100 / columnCount}%`;
      element.style.height = `${TILE_HEIGHT_PX}px`;
      // The DOM order determines the tab order.
      const elementAtIndex = this.#grid.children[index] ?? null;
      if (elementAtIndex !== element) this.#grid.insertBefore(element, elementAtIndex);
    }
    if (visibleKeys.some((key) => !previousTiles.has(key))) this.#callbacks.onNewTiles();
  }

  /** Fetch thumbnails one at a time. A browser has few connections, and saving an edit must not wait for one. */
  #refreshThumbnails = coalesceCalls(async () => {
    for (const tile of this.#tiles.values()) await tile.refreshThumbnail(this.displayQuery, this.classRevision);
  });
}
