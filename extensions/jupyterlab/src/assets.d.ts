// The bundler gives these files as text.
declare module "*.css" {
  const text: string;
  export default text;
}
declare module "*.svg" {
  const text: string;
  export default text;
}
declare module "*.ipynb" {
  const text: string;
  export default text;
}
