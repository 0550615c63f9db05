// HTTP client for the studio's server, and the types of its responses. The routes are defined in routes.py.

/**
 * @typedef {object} ImageState The size and annotation state of one image.
 * @property {string} key Opaque identifier of the image, used in URLs.
 * @property {string} name Path relative to the image directory.
 * @property {number} height In pixels, at full resolution.
 * @property {number} width In pixels, at full resolution.
 * @property {number[]} bandNumbers The numbers in the file of the bands that can be displayed.
 * @property {string} fileVersion Changes when the image file is replaced.
 * @property {string} contentDigest Hash of the image file. Unlike `fileVersion`, it is the same for a copy.
 * @property {string | null} stackKey Identifies the stack or video, if the image is a slice of one.
 * @property {string} serverId Changes when the server is restarted.
 * @property {string} revision Hash of the annotations made in the studio.
 * @property {number[]} tags Class ids of the image-level tags.
 * @property {boolean} hasAcceptedMask The user has accepted a prediction as the mask.
 * @property {boolean} hasMask From any source, including scribbles that cover every pixel.
 * @property {boolean} hasInputMask The mask comes from the input label files.
 * @property {boolean} hasEditedMask The output file in masks/ was edited in another program.
 * @property {number} undoCount
 * @property {number} redoCount
 */

/**
 * @typedef {object} ImageSummary The gallery's data for one image.
 * @property {string} name
 * @property {string} caption The name without directories.
 * @property {string} fileVersion
 * @property {string} revision
 * @property {boolean} hasEditedMask
 * @property {"mask" | "scribbles" | "tags" | null} annotationType The most detailed annotation that the image has.
 * @property {string | null} thumbnailVersion Changes whenever the thumbnail's overlay does.
 */

/**
 * @typedef {object} ClassInfo One entry of the class table. Its index in the table is the class id.
 * @property {string} name
 * @property {string} color In the form "#rrggbb".
 * @property {boolean} isFromInput The class comes from the input label files, so it cannot be renamed.
 */

/**
 * @typedef {object} LabelMap A class id for each pixel, possibly at a lower resolution than the image.
 * @property {number} height
 * @property {number} width
 * @property {1 | 2} bytesPerPixel
 * @property {Uint8Array | Uint16Array} classIds In row-major order. The type's maximum is the ignore index.
 * @property {string} revision The annotation revision that the map was computed from.
 * @property {Uint8Array | null} uncertainty Predictions only: 255 * (1 - confidence) for each pixel.
 * @property {string} [id] Predictions only: identifies this prediction in an "accept" edit.
 * @property {number} [generation] Predictions only: the generation of the model.
 * @property {boolean} [isComplete] Predictions only: every pixel has a class.
 */

/** The server answered with an error status. Any other error from this module means that it is unreachable. */
export class HttpError extends Error {
  /**
   * @param {number} status HTTP status code.
   * @param {string} message The server's explanation, suitable for display.
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** The queue still has edits that the server has not saved. */
export class UnsavedEditsError extends Error {}

/** Return the text to show for an error from a request. */
export function getErrorMessage(error) {
  const hasExplanation = error instanceof HttpError || error instanceof UnsavedEditsError;
  return hasExplanation ? error.message : "The studio is not responding.";
}

export const HTTP_BAD_REQUEST = 400;
export const HTTP_CONFLICT = 409;
const HTTP_FORBIDDEN = 403;

let token = new URLSearchParams(location.search).get("token");

/**
 * Send this tab's access token to the other tabs of the session, and adopt any token that they send later.
 * A restarted server has a new token, which open tabs thus receive from the first tab that is opened with it.
 * @param {string} sessionId
 */
export function synchronizeToken(sessionId) {
  const channel = new BroadcastChannel(`token ${sessionId}`);
  channel.postMessage(token);
  channel.onmessage = (event) => {
    token = event.data;
    history.replaceState(null, "", `?token=${token}${location.hash}`);
  };
}

/**
 * Return a relative URL for a link, which cannot send the token in a header.
 * @param {string} path Relative to /api/.
 */
export function getAuthenticatedUrl(path) {
  return `/api/${path}?token=${token}`;
}

/**
 * Send an authenticated request, and throw unless the response is successful.
 * @param {string} path Relative to /api/.
 * @param {RequestInit} [options]
 * @returns {Promise<Response>}
 */
async function sendRequest(path, options = {}) {
  const response = await fetch(`/api/${path}`, { ...options, headers: { "X-Token": token } });
  if (response.ok) return response;
  // The server was restarted. That counts as unreachable until `synchronizeToken` receives the new token.
  if (response.status === HTTP_FORBIDDEN) throw new Error("The access token has expired.");
  const { error } = await response.json().catch(() => ({ error: response.statusText }));
  throw new HttpError(response.status, error);
}

/**
 * Get a JSON resource.
 * @param {string} path Relative to /api/.
 */
export async function fetchJson(path) {
  const response = await sendRequest(path);
  return response.json();
}

/**
 * Send a JSON body, and return the parsed JSON response.
 * @param {"POST" | "PATCH" | "DELETE"} method
 * @param {string} path Relative to /api/.
 * @param {object} [body]
 */
export async function sendJson(method, path, body = {}) {
  const response = await sendRequest(path, { method, body: JSON.stringify(body) });
  return response.json();
}

/**
 * Get and decode an image.
 * @param {string} path Relative to /api/.
 * @returns {Promise<ImageBitmap>}
 */
export async function fetchBitmap(path) {
  const response = await sendRequest(path);
  return createImageBitmap(await response.blob());
}

/**
 * Get a label map. The body holds the raw class ids, optionally followed by one byte of uncertainty per pixel.
 * @param {string} path Relative to /api/.
 * @returns {Promise<LabelMap>}
 */
export async function fetchLabelMap(path) {
  const response = await sendRequest(path);
  const metadata = JSON.parse(response.headers.get("X-Label-Map"));
  const buffer = await response.arrayBuffer();
  const ArrayType = metadata.bytesPerPixel === 1 ? Uint8Array : Uint16Array;
  const classIds = new ArrayType(buffer, 0, metadata.width * metadata.height);
  const uncertainty = buffer.byteLength > classIds.byteLength ? new Uint8Array(buffer, classIds.byteLength) : null;
  return { ...metadata, classIds, uncertainty };
}
