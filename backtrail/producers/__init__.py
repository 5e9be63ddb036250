"""Everything that makes events: what users call, the hooks in their libraries, the spool, and the importers."""
