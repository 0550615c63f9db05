// Entry point of the page: creates the components, defines the user's actions, and polls the server's status.

import { fetchJson, getErrorMessage, sendJson, synchronizeToken } from "./api.js";
import { AnnotationCanvas, IMAGE_LAYER } from "./canvas.js";
import { ClassPanel } from "./class_panel.js";
import { DisplayPanel } from "./display_panel.js";
import { bindButtonGroup, getElement, setText, showToast } from "./dom.js";
import { suppressDoubleClicks } from "./double_click.js";
import { EditCommands } from "./edit_commands.js";
import { EditQueue } from "./edit_queue.js";
import { Editor } from "./editor.js";
import { Gallery } from "./gallery.js";
import { JobPanel } from "./job_panel.js";
import { bindShortcuts } from "./keyboard.js";
import { formatCount, formatPercentage } from "./numbers.js";
import { ResultsPanel } from "./results_panel.js";
import { coalesceCalls, sleep } from "./scheduling.js";
import { ShapeTools } from "./shape_tools.js";
import { SliceBar } from "./slice_bar.js";
import { renderStatus } from "./status_display.js";

/** @import { ImageSummary } from "./api.js" */
/** @import { ServerStatus } from "./status_display.js" */

const POLL_INTERVAL_MS = 500;
/** Scrolling the gallery triggers additional polls. This delay limits their rate. */
const MIN_POLL_DELAY_MS = 50;
const SLICE_PAGE_STEP = 10;
const ZOOM_STEP = 1.5;
const BRUSH_SIZE_STEP = 1.25;
/** The URL fragment records the open list and image, as `#${listName}/${imageKey}`. */
const FRAGMENT_PATTERN = /^#(?<listName>suggested|review|labeled|all)\/(?<imageKey>\w+)$/;

const session = await fetchJson("session");
synchronizeToken(session.id);

/** @type {ServerStatus | null} */
let serverStatus = null;
let isConnected = true;
/** The first suggested image is opened automatically, but only until the user opens an image or starts working. */
let shouldOpenFirstSuggestion = !location.hash;

const pollStatus = coalesceCalls(updateFromServer);
const canvas = new AnnotationCanvas({
  onStroke: (stroke) => commands.submitEdit(stroke),
  // Deferred, because the pointer event moves the focus when it ends.
  onMissingClass: () => setTimeout(() => classPanel.focusSearch()),
  onPickClass: selectClassAt,
  onHover: renderHoveredClass,
  onViewportChange(viewport) {
    if (!viewport.isFitted) shouldOpenFirstSuggestion = false;
    getElement("fit-image").textContent = formatPercentage(viewport.scale);
    editor.scheduleDetailCrop();
  },
});
const editQueue = new EditQueue(session.id, {
  onSaved: (edit, image) => editor.handleSavedEdit(edit, image),
  getClassName: (classId) => classPanel.classes[classId]?.name,
  onRejected: () => commands.restoreSavedState(),
  onChange() {
    if (editQueue.edits.length > 0) shouldOpenFirstSuggestion = false;
    editor.updatePendingStrokes();
    renderPage();
  },
});
const editor = new Editor(canvas, editQueue, renderPage);
const gallery = new Gallery({ onOpen: openImage, onListLoaded: renderPage, onNewTiles: pollForNewTiles });
const commands = new EditCommands(canvas, editor, editQueue, { openImage, openNextImage, onChange: renderPage });
const shapeTools = new ShapeTools({
  canvas,
  editor,
  onCommit: (edit, image = editor.image) => commands.submitShape(image, edit),
  onFailure: ({ key, name }, reason) => editQueue.reportFailure({ kind: "paint", key, imageName: name }, reason),
  onWaitingCountChange: renderPage,
  getNextKey: () => gallery.nextKey,
});
const classPanel = new ClassPanel(session.id, {
  onSelect: () => setTool(shapeTools.activeToolName ?? "brush"),
  onToggleTag: (classId) => commands.toggleTag(classId),
  onChange: renderPage,
  onOverlaysOutdated: () => editor.refreshImageState(),
  waitUntilSaved: () => editQueue.waitUntilSaved(),
});
const displayPanel = new DisplayPanel(session.id, applyDisplaySettings);
const jobPanel = new JobPanel(() => startServerTask("job/stop"));
const resultsPanel = new ResultsPanel();
const sliceBar = new SliceBar(openImage);

suppressDoubleClicks();
bindControls();
bindKeyboard();
await startPage();

// Navigation

/** @param {string | undefined} key Without a key, as past the end of a list, nothing happens. */
function openImage(key) {
  if (!key) return;
  shouldOpenFirstSuggestion = false;
  // A stroke in progress was made on the image that is still shown.
  canvas.finishGesture();
  history.replaceState(null, "", `#${gallery.listName}/${key}`);
  editor.openImage(key, { keepViewport: sliceBar.containsImage(key) });
  gallery.selectImage(key);
  renderPage();
}

function openPreviousImage() {
  openImage(gallery.previousKey);
}

function openNextImage() {
  openImage(gallery.nextKey);
}

// Tools and view settings

function selectClassAt(imagePoint) {
  const classId = editor.getClassIdAt(imagePoint);
  if (classId !== null) classPanel.selectClass(classId);
}

function setTool(tool) {
  canvas.tool = tool;
  renderPage();
}

function undoLastAction() {
  if (!shapeTools.undoStep()) commands.undoEdit();
}

function setViewMode(viewMode) {
  canvas.viewMode = viewMode;
  canvas.requestRedraw();
  renderPage();
}

/** Set the brush diameter in CSS pixels. The slider limits it to its range. */
function setBrushSize(size) {
  const slider = getElement("brush-size");
  slider.value = size;
  canvas.brushSize = slider.valueAsNumber;
  canvas.updateCursor();
}

function applyDisplaySettings() {
  editor.setDisplayQuery(displayPanel.query);
  gallery.displayQuery = displayPanel.query;
}

function showHelp() {
  getElement("help-dialog").showModal();
}

/** Create an action that sets `temporaryValue` while its key is held, and restores the previous value afterwards. */
function createHoldAction(getValue, setValue, temporaryValue) {
  let previousValue;
  return (isDown) => {
    if (isDown) previousValue = getValue();
    setValue(isDown ? temporaryValue : previousValue);
  };
}

// Rendering

/** Update the cursor, the class panel and the status display from the current state. */
function renderPage() {
  canvas.classes = classPanel.classes;
  canvas.selectedClassId = classPanel.selectedClassId;
  canvas.updateCursor();
  shapeTools.update();
  classPanel.updateRows(editor.tags, editor.areaFractions);
  renderHoveredClass();
  if (editor.image) displayPanel.setBandNumbers(editor.image.bandNumbers);
  sliceBar.update(editor.image, editor.requestedKey, serverStatus?.listRevisions.labeled);
  renderStatus({ canvas, commands, editor, editQueue, gallery, shapeTools, serverStatus, isConnected });
}

function renderHoveredClass() {
  const imagePoint = canvas.hoveredImagePoint;
  const classId = imagePoint ? editor.getClassIdAt(imagePoint) : null;
  setText(getElement("hovered-class"), classPanel.classes[classId]?.name ?? "");
}

// Communication with the server

/** Fetch the server's status, and update every component from it. */
async function updateFromServer() {
  const previousStatus = serverStatus;
  const openKey = editor.requestedKey;
  try {
    // The server predicts these images in this order, so the next image is ready when it is opened.
    const imageKeys = [gallery.nextKey, ...gallery.visibleKeys, openKey].filter(Boolean);
    serverStatus = await sendJson("POST", "status", { imageKeys });
    if (serverStatus.classRevision !== classPanel.revision) await classPanel.loadClasses();
    await gallery.synchronizeList(serverStatus.listRevisions, serverStatus.model.state === "ready");
    await resultsPanel.showStatus(serverStatus.results);
  } catch {
    isConnected = false;
    renderPage();
    return;
  }
  const hasReconnected = !isConnected;
  isConnected = true;
  if (hasReconnected) editor.refreshImageState();
  if (shouldOpenFirstSuggestion && gallery.listName === "suggested" && !gallery.isSearching) {
    openImage(gallery.imageKeys[0]);
  }
  setText(getElement("dataset-name"), `${session.datasetName} · ${formatCount(serverStatus.imageCount, "image")}`);
  gallery.classRevision = serverStatus.classRevision;
  gallery.setSuggestionProgress(serverStatus.suggestionProgress);
  gallery.updateTiles(serverStatus.imageSummaries);
  if (openKey && openKey === editor.requestedKey) updateOpenImage(serverStatus.imageSummaries[openKey]);
  jobPanel.showJob(serverStatus.job, serverStatus.results);
  if (hasReconnected || JSON.stringify(serverStatus) !== JSON.stringify(previousStatus)) renderPage();
  await sleep(MIN_POLL_DELAY_MS);
}

/** A poll can open an image, so none is sent before `startPage` has chosen the image and the focus. */
function pollForNewTiles() {
  if (editor.requestedKey) pollStatus();
}

/** @param {ImageSummary | undefined} summary That of the requested image. Undefined if its file was deleted. */
function updateOpenImage(summary) {
  if (summary && editor.isLoaded && summary.fileVersion !== editor.image.fileVersion) {
    // The file was replaced, so the pixels on the canvas are those of another image.
    canvas.finishGesture();
    editor.image = null;
    openImage(editor.requestedKey);
  } else {
    editor.handleServerStatus(summary ?? {}, serverStatus.model.generation);
  }
}

/** Start or stop a background task on the server, and poll at once to show its progress. */
async function startServerTask(path, body = {}) {
  await sendJson("POST", path, body).catch((error) => showToast(getErrorMessage(error)));
  pollStatus();
}

/**
 * Start a run on all images, once all edits are saved.
 * @param {{exportFormat?: string, splitTouching?: boolean}} exportRequest How to export the masks afterwards.
 */
function startJob(exportRequest) {
  editQueue.waitUntilSaved().then(
    () => startServerTask("job", exportRequest),
    (error) => showToast(getErrorMessage(error)),
  );
}

// Startup

function bindControls() {
  // Unlike the queue's edits, these are not in the browser's storage yet.
  addEventListener("beforeunload", (event) => {
    if (commands.deferredCount + shapeTools.waitingCount > 0) event.preventDefault();
  });
  const clickActions = {
    undo: undoLastAction,
    redo: () => commands.redoEdit(),
    previous: openPreviousImage,
    next: openNextImage,
    help: showHelp,
    accept: () => commands.acceptMask(),
    reopen: () => commands.reopenMask(),
    run: () => startJob({}),
    export: () => getElement("export-dialog").showModal(),
    "fit-image": () => canvas.fitImage(),
    "suggest-more": () => startServerTask("suggestions"),
    "reapply-edits": () => commands.reapplyBlockedEdits(),
    "discard-edits": () => commands.discardBlockedEdits(),
    "open-failed-image": () => openImage(editQueue.failureLog.failures[0].key),
    "dismiss-failure": () => editQueue.failureLog.dismissOldestFailure(),
  };
  for (const [elementId, action] of Object.entries(clickActions)) getElement(elementId).onclick = action;
  for (const dialog of document.querySelectorAll("dialog")) {
    dialog.querySelector(".close").addEventListener("click", () => dialog.close());
  }
  bindButtonGroup(getElement("tools"), "tool", setTool);
  bindButtonGroup(getElement("view-modes"), "viewMode", setViewMode);
  bindButtonGroup(getElement("export-formats"), "format", (exportFormat) => {
    getElement("export-dialog").close();
    const hasObjects = getElement("export-formats").querySelector(`[data-format="${exportFormat}"][data-objects]`);
    startJob({ exportFormat, splitTouching: Boolean(hasObjects) && getElement("split-touching").checked });
  });
  getElement("brush-size").oninput = (event) => setBrushSize(event.target.valueAsNumber);
  getElement("opacity").oninput = (event) => {
    canvas.overlayOpacity = event.target.valueAsNumber / 100;
    getElement("viewport").style.setProperty("--overlay-opacity", String(canvas.overlayOpacity));
    canvas.requestRedraw([IMAGE_LAYER]);
  };
  getElement("viewport").onpointermove = () => {
    // Once there is a class to paint with, a pointer over the image means that the user may be working on it.
    if (classPanel.classes.length > 0) shouldOpenFirstSuggestion = false;
  };
}

function bindKeyboard() {
  bindShortcuts({
    onUndo: undoLastAction,
    onRedo: () => commands.redoEdit(),
    onDigit(classId, isShiftHeld) {
      if (isShiftHeld) commands.toggleTag(classId);
      else classPanel.selectClass(classId);
    },
    holdActions: {
      " ": createHoldAction(() => canvas.tool, setTool, "pan"),
      h: createHoldAction(() => canvas.viewMode, setViewMode, "image"),
    },
    pressActions: {
      b: () => setTool("brush"),
      e: () => setTool("eraser"),
      s: () => setTool("outline"),
      p: () => setTool("polygon"),
      m: () => setViewMode("mask"),
      d: () => setViewMode(canvas.viewMode === "uncertainty" ? "mask" : "uncertainty"),
      c: () => displayPanel.togglePanel(),
      f: () => canvas.fitImage(),
      "[": () => setBrushSize(Math.floor(canvas.brushSize / BRUSH_SIZE_STEP)),
      "]": () => setBrushSize(Math.ceil(canvas.brushSize * BRUSH_SIZE_STEP)),
      "+": () => canvas.zoomBy(ZOOM_STEP),
      "=": () => canvas.zoomBy(ZOOM_STEP),
      "-": () => canvas.zoomBy(1 / ZOOM_STEP),
      "/": () => classPanel.focusSearch(),
      "?": showHelp,
      ",": () => sliceBar.stepAlongAxis(0, -1),
      ".": () => sliceBar.stepAlongAxis(0, 1),
      "<": () => sliceBar.stepAlongAxis(1, -1),
      ">": () => sliceBar.stepAlongAxis(1, 1),
      PageUp: () => sliceBar.stepAlongAxis(0, -SLICE_PAGE_STEP),
      PageDown: () => sliceBar.stepAlongAxis(0, SLICE_PAGE_STEP),
      ArrowLeft: openPreviousImage,
      ArrowUp: openPreviousImage,
      ArrowRight: openNextImage,
      ArrowDown: openNextImage,
      Enter: () => shapeTools.commitDraft() || commands.acceptOrSkipMask(),
      Backspace: () => shapeTools.undoStep(),
      Escape: () => shapeTools.discardDraft(),
    },
  });
}

/** Load the classes, the list and the image that the URL names, and start polling. */
async function startPage() {
  document.title = `${session.datasetName} · segsprout studio`;
  getElement("save-status").title = `Labels are saved in ${session.annotationDirectory}`;

  const fragment = FRAGMENT_PATTERN.exec(location.hash)?.groups;
  const imageKey = fragment?.imageKey ?? session.firstImageKey;
  applyDisplaySettings();
  await Promise.all([
    classPanel.loadClasses(),
    editQueue.startRecovery(),
    gallery.loadList(fragment?.listName ?? "suggested"),
  ]);
  // The user may have opened an image in the meantime.
  if (!editor.requestedKey) {
    editor.openImage(imageKey);
    gallery.selectImage(imageKey);
    if (classPanel.classes.length === 0) classPanel.focusSearch();
  }
  pollStatus();
  setInterval(() => {
    if (!document.hidden) pollStatus();
  }, POLL_INTERVAL_MS);
}
