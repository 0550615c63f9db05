// Rendering of the status indicators, the messages over the canvas, and the toolbars.

import { HttpError } from "./api.js";
import { getElement, setFileName, setPressedButton, setText } from "./dom.js";
import { formatCount, formatNumber } from "./numbers.js";

/** @import { ImageSummary } from "./api.js" */
/** @import { AnnotationCanvas } from "./canvas.js" */
/** @import { EditCommands } from "./edit_commands.js" */
/** @import { EditQueue } from "./edit_queue.js" */
/** @import { Editor } from "./editor.js" */
/** @import { Gallery } from "./gallery.js" */
/** @import { JobStatus } from "./job_panel.js" */
/** @import { ResultsStatus } from "./results_panel.js" */
/** @import { ShapeTools } from "./shape_tools.js" */

/**
 * @typedef {object} ServerStatus The response to a status poll.
 * @property {string} classRevision
 * @property {{state: "waiting" | "training" | "ready" | "failed", generation: number, errorMessage: string}} model
 * @property {number | null} suggestionProgress
 * @property {Record<string, string>} listRevisions By list name.
 * @property {number} imageCount
 * @property {number} labeledCount
 * @property {JobStatus} job
 * @property {ResultsStatus} results
 * @property {Record<string, ImageSummary>} imageSummaries By image key.
 */

/**
 * @typedef {object} PageState
 * @property {AnnotationCanvas} canvas
 * @property {EditCommands} commands
 * @property {Editor} editor
 * @property {EditQueue} editQueue
 * @property {Gallery} gallery
 * @property {ShapeTools} shapeTools
 * @property {ServerStatus | null} serverStatus Null until the first poll succeeds.
 * @property {boolean} isConnected Whether the last poll succeeded.
 */

/** @param {PageState} state */
export function renderStatus(state) {
  renderSaveIndicator(state);
  renderModelIndicator(state);
  renderMessages(state);
  renderImageDetails(state);
  renderButtons(state);
  getElement("viewport").ariaBusy = !state.editor.isUpToDate || state.commands.deferredCount > 0;
  getElement("viewport").toggleAttribute("data-loading", !state.editor.isLoaded);
  getElement("uncertainty-legend").hidden = state.canvas.viewMode !== "uncertainty";
}

/**
 * @param {string} elementId
 * @param {"neutral" | "success" | "pending" | "error"} status Determines the color.
 * @param {string} text
 */
function setIndicator(elementId, status, text) {
  const indicator = getElement(elementId);
  indicator.dataset.status = status;
  setText(indicator, text);
}

/** @param {PageState} state */
function renderSaveIndicator({ commands, editQueue, shapeTools }) {
  const unsavedCount = editQueue.edits.length + commands.deferredCount + shapeTools.waitingCount;
  const failureCount = editQueue.failureLog.failures.length;
  if (editQueue.error) setIndicator("save-status", "error", `${formatCount(unsavedCount, "change")} not saved`);
  else if (failureCount > 0) setIndicator("save-status", "error", `${formatCount(failureCount, "change")} failed`);
  else if (unsavedCount > 0) setIndicator("save-status", "pending", "Saving");
  else setIndicator("save-status", "success", "Saved");
}

/** @param {PageState} state */
function renderModelIndicator({ serverStatus, isConnected }) {
  const modelState = serverStatus?.model.state;
  if (!isConnected) {
    setIndicator("model-status", "error", "Not connected");
  } else if (modelState === "training") {
    const isPaused = serverStatus.job.state === "running";
    setIndicator("model-status", "pending", isPaused ? "Training after the run" : "Training");
  } else if (modelState === "ready") {
    setIndicator("model-status", "success", `Trained on ${formatCount(serverStatus.labeledCount, "image")}`);
  } else if (modelState === "failed") {
    setIndicator("model-status", "error", "Training failed");
  } else {
    setIndicator("model-status", "neutral", "No model yet");
  }
}

/**
 * Show the error that blocks the edit queue if the server sent one, and otherwise the current hint.
 * The oldest failed edit is shown below either.
 * @param {PageState} state
 */
function renderMessages(state) {
  const { editQueue } = state;
  const hasSaveError = editQueue.error instanceof HttpError;
  const hint = selectHint(state);
  getElement("hint").textContent = hint;
  getElement("hint").hidden = !hint || hasSaveError;
  getElement("save-error").hidden = !hasSaveError;
  getElement("reapply-edits").hidden = !editQueue.hasConflict;
  setText(getElement("save-error-message"), editQueue.error?.message ?? "");
  const [failure] = editQueue.failureLog.failures;
  getElement("edit-failure").hidden = !failure;
  setText(getElement("edit-failure-message"), failure?.message ?? "");
}

/**
 * Return the most important error or instruction that applies, or an empty string.
 * @param {PageState} state
 */
function selectHint({ canvas, editor, editQueue, serverStatus, isConnected }) {
  const { image, prediction } = editor;
  if (!isConnected) return "The studio has stopped. Start it again and open its new address: this tab then reconnects.";
  if (editQueue.error) return "The studio is not responding.";
  const errorMessage = editor.errorMessage || serverStatus?.model.errorMessage;
  if (errorMessage) return errorMessage;
  if (!image || !serverStatus) return "";
  if (image.hasEditedMask) return "This mask was edited in masks/. It overrides any annotation made here.";
  if (canvas.classes.length < 2) return "Name at least two classes on the right, such as your object and background.";
  if (serverStatus.model.state === "waiting")
    return "Paint or outline something in each of two classes to get a predicted mask.";
  if (serverStatus.model.state === "training" && prediction && !prediction.isComplete)
    return "Training on your labels…";
  return "";
}

/**
 * Show the open image's name, position in the list and size.
 * @param {PageState} state
 */
function renderImageDetails({ editor, gallery, serverStatus }) {
  const { image } = editor;
  const name = image?.name ?? serverStatus?.imageSummaries[editor.requestedKey]?.name ?? "";
  setFileName(getElement("image-name"), name);
  getElement("image-name").title = name;

  const details = [];
  const { selectedIndex } = gallery;
  if (selectedIndex >= 0)
    details.push(`${formatNumber(selectedIndex + 1)} of ${formatNumber(gallery.imageKeys.length)}`);
  if (image) details.push(`${image.width}×${image.height}`);
  if (image?.hasInputMask) details.push("input mask");
  getElement("image-details").textContent = details.join(" · ");
}

/** @param {PageState} state */
function renderButtons({ canvas, commands, editor, gallery }) {
  const { image } = editor;
  setPressedButton(getElement("tools"), "tool", canvas.tool);
  setPressedButton(getElement("view-modes"), "viewMode", canvas.viewMode);
  getElement("undo").disabled = !image?.undoCount && editor.pendingEdits.length === 0 && !editor.lastAcceptedImage;
  getElement("redo").disabled = !image?.redoCount;
  getElement("previous").disabled = !gallery.previousKey;
  getElement("next").disabled = !gallery.nextKey;
  const canReopen = Boolean(image?.hasAcceptedMask && !image.hasEditedMask);
  getElement("accept").disabled = !editor.canAcceptMask || commands.isAcceptLocked;
  getElement("reopen").disabled = !editor.isLoaded || commands.isAcceptLocked;
  getElement("accept").hidden = canReopen;
  getElement("accept").querySelector("kbd").hidden = Boolean(image?.hasMask);
  getElement("reopen").hidden = !canReopen;
}
