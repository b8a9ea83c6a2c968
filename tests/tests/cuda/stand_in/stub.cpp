// What a toolkit puts in its `stubs` folder, for linking on a machine with no driver.

constexpr int STUB_LIBRARY = 34;

extern "C" int cuInit(unsigned) { return STUB_LIBRARY; }
