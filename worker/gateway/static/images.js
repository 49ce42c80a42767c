// Reads an attached file into an image that is small enough to send with every turn, and to keep through a reload.

const MAX_BYTES = 2 ** 19;
/** Models scale an image down to about this many pixels a side, or fewer. */
const MAX_SIDE = 2048;
const JPEG_QUALITY = 0.85;
const SENT_AS_THEY_ARE = ["image/png", "image/jpeg", "image/webp", "image/gif"];

/** The image as {name, media_type, data}. Throws if the browser cannot decode the file. */
export async function readImage(file) {
  const bitmap = await createImageBitmap(file);
  const isFit = file.size <= MAX_BYTES && SENT_AS_THEY_ARE.includes(file.type);
  const blob = isFit ? file : await asJpeg(bitmap);
  bitmap.close();
  return { name: file.name, media_type: blob.type, data: await base64Of(blob) };
}

function asJpeg(bitmap) {
  const scale = Math.min(1, MAX_SIDE / Math.max(bitmap.width, bitmap.height));
  const canvas = new OffscreenCanvas(Math.ceil(bitmap.width * scale), Math.ceil(bitmap.height * scale));
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return canvas.convertToBlob({ type: "image/jpeg", quality: JPEG_QUALITY });
}

function base64Of(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split(",")[1]);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}
