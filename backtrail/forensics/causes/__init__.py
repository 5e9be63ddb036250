"""From a wrong value to the step where it entered the run. These modules take events, and do no I/O."""
