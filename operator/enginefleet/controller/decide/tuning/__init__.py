"""Orders each GPU class's search, stores its result, and brings the better settings into the target."""
