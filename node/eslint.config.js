import js from "@eslint/js";
import { defineConfig } from "eslint/config";
import typescript from "typescript-eslint";

export default defineConfig({ ignores: ["dist", "eslint.config.js"] }, js.configs.recommended, typescript.configs.strict);
