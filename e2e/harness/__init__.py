"""An installed enginefleet, and the ways in which scenarios drive and observe it."""
