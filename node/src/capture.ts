// Puts every patch in place.

import { syncBuiltinESMExports } from "node:module";
import { captureClocksAndChance } from "./ambient.ts";
import { captureFetch } from "./fetch.ts";
import { captureHttp } from "./http.ts";
import { followServedRequests } from "./links.ts";
import { capturePrograms } from "./programs.ts";
import { watchTimers } from "./timers.ts";
import { watchWhatIsNotCaptured } from "./uncaptured.ts";

export function capture(): void {
  captureFetch();
  captureHttp();
  capturePrograms();
  captureClocksAndChance();
  watchWhatIsNotCaptured();
  watchTimers();
  followServedRequests();
  syncBuiltinESMExports();
}
