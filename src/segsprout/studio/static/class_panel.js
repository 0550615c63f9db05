// The class list: selecting, searching, adding, renaming, recoloring and removing classes, and tagging the open image.

import { fetchJson, getErrorMessage, sendJson } from "./api.js";
import { askHowToRemoveClass } from "./class_removal_dialog.js";
import { createElement, createIcon, getElement, showToast } from "./dom.js";
import { formatNumber, formatPercentage } from "./numbers.js";
import { StoredValue } from "./stored_value.js";

/** @import { ClassInfo } from "./api.js" */

/**
 * @typedef {object} ClassRow The elements that show one class.
 * @property {HTMLLIElement} element
 * @property {HTMLButtonElement} selectButton
 * @property {HTMLButtonElement} tagButton
 * @property {HTMLSpanElement} areaLabel
 * @property {string} renderedState What `updateRows` wrote last, so that it can skip unchanged rows.
 */

/**
 * @typedef {object} ClassPanelCallbacks
 * @property {() => void} onSelect A class was selected.
 * @property {(classId: number) => void} onToggleTag The tag button of a class was clicked.
 * @property {() => void} onChange The rows were rebuilt, and need a call to `updateRows`.
 * @property {() => void} onOverlaysOutdated The id or the color of a class has changed.
 * @property {() => Promise<void>} waitUntilSaved Resolves once all edits are saved, and rejects if they cannot be.
 */

const MAX_ROW_COUNT = 500;
const MAX_CLASS_NAME_LENGTH = 100;
const DIGIT_SHORTCUTS = "1234567890";

export class ClassPanel {
  /** @type {ClassInfo[]} Indexed by class id. */
  classes = [];
  /** @type {string | null} Hash of the class table. */
  revision = null;
  /** @type {number | null} Null only while there are no classes. */
  selectedClassId = null;

  #callbacks;
  #searchInput = getElement("class-name");
  /** @type {Map<number, ClassRow>} By class id, in display order. */
  #rows = new Map();
  /** The index among the rows of the match that Enter selects, or -1 if Enter adds the search text. */
  #highlightedIndex = -1;
  /** @type {StoredValue} The selection is kept by name, because ids change when a class is removed. */
  #selectedName;
  /** @type {string[]} The names that were submitted, but are not in the class table yet. */
  #pendingNames = [];
  #isRenaming = false;
  #lastRequest = Promise.resolve();

  /**
   * @param {string} sessionId
   * @param {ClassPanelCallbacks} callbacks
   */
  constructor(sessionId, callbacks) {
    this.#callbacks = callbacks;
    this.#selectedName = new StoredValue(`class ${sessionId}`, null);
    this.#searchInput.oninput = () => this.#handleSearchInput();
    this.#searchInput.onkeydown = (event) => this.#handleSearchKey(event);
    this.#searchInput.onblur = () => {
      if (this.#typedShortcutId !== null) this.#searchInput.value = "";
    };
  }

  /** Fetch the class table, after any request that changes it. */
  loadClasses() {
    const request = this.#lastRequest.then(async () => this.#setClassTable(await fetchJson("classes")));
    this.#lastRequest = request.catch(() => {});
    return request;
  }

  /** Make a class the one that the brush paints. An id beyond the class table is ignored. */
  selectClass(classId) {
    const name = this.classes[classId]?.name ?? this.#pendingNames[classId - this.classes.length];
    if (name === undefined) return;
    this.#selectedName.value = name;
    if (classId < this.classes.length) this.selectedClassId = classId;
    this.#callbacks.onSelect();
    this.#rows.get(classId)?.element.scrollIntoView({ block: "nearest" });
  }

  focusSearch() {
    this.#searchInput.focus();
  }

  /**
   * Show the selection, and the tags and class areas of the open image.
   * @param {Set<number>} tags Class ids.
   * @param {ArrayLike<number>} areaFractions Indexed by class id.
   */
  updateRows(tags, areaFractions) {
    for (const [classId, row] of this.#rows) {
      const isSelected = classId === this.selectedClassId;
      const isTagged = tags.has(classId);
      const areaText = formatAreaFraction(areaFractions[classId]);
      const state = [isSelected, isTagged, areaText].join();
      if (row.renderedState === state) continue;
      row.renderedState = state;
      row.element.classList.toggle("selected", isSelected);
      row.selectButton.ariaPressed = String(isSelected);
      row.tagButton.ariaPressed = String(isTagged);
      row.areaLabel.textContent = areaText;
    }
  }

  // Searching

  /**
   * The input keeps the focus after Enter, so digits that are meant as class shortcuts arrive in it. They act as
   * shortcuts, and still remain text: a name can start with a digit, and a number can be a search.
   * @returns {number | null} The class id of the last digit, if the input holds nothing but shortcuts.
   */
  get #typedShortcutId() {
    const text = this.#searchInput.value;
    if (!/^\d+$/.test(text) || (text.length > 1 && this.classes.some(({ name }) => name.includes(text)))) return null;
    const classId = DIGIT_SHORTCUTS.indexOf(text.at(-1));
    return classId < this.classes.length + this.#pendingNames.length ? classId : null;
  }

  /** The text that filters the list. */
  get #searchText() {
    return this.#typedShortcutId === null ? this.#searchInput.value.trim() : "";
  }

  /** @returns {number} The id of the class with that name in any case, even if it is still pending, or -1. */
  #findClassId(name) {
    const names = [...this.classes.map((classInfo) => classInfo.name), ...this.#pendingNames];
    return names.findIndex((otherName) => otherName.toLowerCase() === name.toLowerCase());
  }

  /** @returns {number[]} The classes whose names contain the search text: an exact match, prefixes, then the rest. */
  #findMatches() {
    const query = this.#searchText.toLowerCase();
    const names = this.classes.map(({ name }) => name.toLowerCase());
    const getRank = (classId) => {
      if (names[classId] === query) return 0;
      return names[classId].startsWith(query) ? 1 : 2;
    };
    const classIds = [...names.keys()].filter((classId) => names[classId].includes(query));
    return classIds.sort((first, second) => getRank(first) - getRank(second));
  }

  #handleSearchInput() {
    this.#highlightedIndex = -1;
    this.#renderList();
    if (this.#typedShortcutId !== null) this.selectClass(this.#typedShortcutId);
  }

  #handleSearchKey(event) {
    if (event.isComposing) return;
    if (event.key === "Enter") {
      this.#submitSearch();
    } else if (event.key === "Escape") {
      this.#clearSearch();
      this.#searchInput.blur();
    } else if (["ArrowDown", "ArrowUp"].includes(event.key) && this.#searchText) {
      event.preventDefault();
      const index = this.#highlightedIndex + (event.key === "ArrowDown" ? 1 : -1);
      if (index >= -1 && index < this.#rows.size) this.#highlightedIndex = index;
      this.#renderList();
      getElement("classes").querySelector(".shortcut")?.scrollIntoView({ block: "nearest" });
    }
  }

  /**
   * Select the highlighted match or the class with exactly the typed name, and otherwise add that name.
   * The input keeps the focus in every case, so that the next name cannot turn into shortcuts.
   */
  #submitSearch() {
    const name = this.#searchInput.value.trim();
    if (!name) return;
    const classId = [...this.#rows.keys()][this.#highlightedIndex] ?? this.#findClassId(name);
    this.#clearSearch();
    if (classId >= 0) this.selectClass(classId);
    else this.#addClass(name);
  }

  #clearSearch() {
    this.#searchInput.value = "";
    this.#highlightedIndex = -1;
    this.#renderList();
  }

  // Changing the class table

  /** Adopt the server's class table if its revision is new. The selection follows renames and merges. */
  #setClassTable({ classes, revision, successors }) {
    if (revision === this.revision) return;
    const areOverlaysOutdated = this.classes.some(
      ({ name, color }, classId) => classes[classId]?.name !== name || classes[classId].color !== color,
    );
    const previousName = this.classes[this.selectedClassId]?.name;
    this.classes = classes;
    this.revision = revision;
    const findId = (name) => classes.findIndex((classInfo) => classInfo.name === name);
    const { value: selectedName } = this.#selectedName;
    if (findId(selectedName) < 0 && typeof successors[selectedName] === "string") {
      this.#selectedName.value = successors[selectedName];
    }
    const classId = [this.#selectedName.value, previousName].map(findId).find((id) => id >= 0) ?? 0;
    this.selectedClassId = classes.length > 0 ? classId : null;
    this.#renderList();
    if (areOverlaysOutdated) this.#callbacks.onOverlaysOutdated();
  }

  #addClass(typedName) {
    const name = typedName.split(/\s+/).join(" ");
    this.#pendingNames.push(name);
    this.selectClass(this.#findClassId(name));
    this.#enqueueRequest(async () => {
      const table = await sendJson("POST", "classes", { name }).finally(() => this.#pendingNames.shift());
      this.#setClassTable(table);
      this.#rows.get(this.selectedClassId)?.element.scrollIntoView({ block: "nearest" });
    });
  }

  /** Send a change of one class. `expectedName` lets the server detect that another tab has changed the class. */
  #updateClass(path, expectedName, fields) {
    this.#enqueueRequest(async () => this.#setClassTable(await sendJson("PATCH", path, { expectedName, ...fields })));
  }

  /** Remove a class at once if no label has it, and otherwise ask what is to become of its labels. */
  async #removeClass(classId) {
    const { classes } = this;
    let choice = {};
    try {
      await this.#callbacks.waitUntilSaved();
      const usage = await fetchJson(`classes/${classId}/usage`);
      if (usage.imageCount > 0 || usage.isUsedInInput) choice = await askHowToRemoveClass(classes, classId, usage);
    } catch (error) {
      showToast(getErrorMessage(error));
      return;
    }
    if (choice === null) return;
    const body = { expectedName: classes[classId].name, ...choice };
    this.#enqueueRequest(async () => this.#setClassTable(await sendJson("DELETE", `classes/${classId}`, body)));
  }

  /** Run a request after all earlier ones, so that classes that are added quickly get their ids in that order. */
  #enqueueRequest(sendRequest) {
    this.#lastRequest = this.#lastRequest.then(sendRequest).catch((error) => {
      showToast(`${getErrorMessage(error)} No class was changed.`);
      this.#renderList();
    });
  }

  // Rendering

  /** Rebuild the list from the classes that match the search text. */
  #renderList() {
    // Removing the focused input would turn the rest of the name that is being typed into shortcuts.
    if (this.#isRenaming) return;
    const searchText = this.#searchText;
    const classIds = this.#findMatches();
    const canAdd = searchText && this.#findClassId(searchText) < 0;
    this.#rows = new Map(classIds.slice(0, MAX_ROW_COUNT).map((classId) => [classId, this.#createRow(classId)]));
    const items = [...this.#rows.values()].map((row) => row.element);
    if (canAdd) items.unshift(this.#createAddItem(searchText));
    if (searchText) {
      const enterIndex = Math.max(this.#highlightedIndex + (canAdd ? 1 : 0), 0);
      items[enterIndex]?.querySelector(".select-class").append(createElement("kbd", { className: "shortcut" }, "Enter"));
    }
    if (classIds.length > MAX_ROW_COUNT) {
      items.push(createHintItem(`Type to find ${formatNumber(classIds.length - MAX_ROW_COUNT)} more`));
    }
    if (!searchText && this.classes.length < 2) items.push(createHintItem("Type a name and press Enter."));
    else if (!searchText) items.push(createHintItem("Press Esc when done.", "escape-hint"));
    getElement("classes").replaceChildren(...items);
    this.#callbacks.onChange();
  }

  /** Create the list item that adds the search text as a class. */
  #createAddItem(name) {
    const label = createElement("span", { className: "truncated" }, `Add “${name}”`);
    const button = createElement("button", { className: "select-class" }, "+", label);
    button.onclick = () => {
      this.#highlightedIndex = -1;
      this.#submitSearch();
      this.focusSearch();
    };
    return createElement("li", {}, button);
  }

  /** @returns {ClassRow} */
  #createRow(classId) {
    const { name, color, isFromInput } = this.classes[classId];
    const colorLabel = `Colour of ${name}`;
    const colorInput = createElement("input", { type: "color", value: color, title: colorLabel, ariaLabel: colorLabel });
    colorInput.onchange = () => this.#updateClass(`classes/${classId}/color`, name, { color: colorInput.value });
    const areaLabel = createElement("span", { className: "area-fraction" });
    const nameLabel = createElement("span", { className: "truncated" }, name);
    const selectButton = createElement("button", { className: "select-class", title: name, ariaLabel: name });
    selectButton.append(nameLabel, areaLabel);
    selectButton.onclick = () => {
      if (this.#searchText) this.#clearSearch();
      this.selectClass(classId);
    };
    const element = createElement("li", {}, createElement("kbd", {}, DIGIT_SHORTCUTS[classId] ?? ""));
    element.append(colorInput, selectButton);
    if (isFromInput) {
      selectButton.title = `${name}. It comes from your label files, so rename it there.`;
    } else {
      const showRenameInput = () => this.#showRenameInput(element, classId, name);
      element.append(createIconButton("edit-class", "rename", `Rename ${name}`, showRenameInput));
    }
    const removeClass = () => this.#removeClass(classId);
    element.append(createIconButton("edit-class single-click", "remove", `Remove ${name}`, removeClass));
    const toggleTag = () => this.#callbacks.onToggleTag(classId);
    const tagButton = createIconButton("tag", "tags", `Tag the image with ${name}`, toggleTag);
    element.append(tagButton);
    return { element, selectButton, tagButton, areaLabel, renderedState: "" };
  }

  /** Replace a row's contents with a text input. Enter or loss of focus renames the class, and Escape cancels. */
  #showRenameInput(rowElement, classId, currentName) {
    const input = createElement("input", {
      value: currentName,
      ariaLabel: `New name for ${currentName}`,
      maxLength: MAX_CLASS_NAME_LENGTH,
    });
    input.onkeydown = (event) => {
      if (event.key === "Escape") input.value = currentName;
      if (["Enter", "Escape"].includes(event.key) && !event.isComposing) input.blur();
    };
    input.onblur = () => {
      input.onblur = null;
      this.#isRenaming = false;
      if (input.value !== currentName) this.#updateClass(`classes/${classId}`, currentName, { name: input.value });
      this.#renderList();
    };
    this.#isRenaming = true;
    rowElement.replaceChildren(input);
    input.focus();
    input.select();
  }
}

/** Format the fraction of the image that a class covers. An absent class gets an empty string. */
function formatAreaFraction(fraction) {
  if (!fraction) return "";
  return fraction < 0.01 ? "<1%" : formatPercentage(fraction);
}

function createIconButton(className, iconName, label, onclick) {
  const properties = { className: `plain ${className}`, title: label, ariaLabel: label, onclick };
  return createElement("button", properties, createIcon(iconName));
}

function createHintItem(text, className = "") {
  return createElement("li", { className: `muted ${className}` }, text);
}
