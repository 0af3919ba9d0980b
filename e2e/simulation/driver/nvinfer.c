/* Stands in for libnvinfer: it knows its version, given at compile time, and nothing else. */
int getInferLibMajorVersion(void) { return MAJOR; }
int getInferLibMinorVersion(void) { return MINOR; }
int getInferLibPatchVersion(void) { return PATCH; }
int getInferLibBuildVersion(void) { return BUILD; }
