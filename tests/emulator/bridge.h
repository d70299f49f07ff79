// Calls one instantiation of a kernel, KERNEL, under the scheduler whose header is included first.

#define __syncthreads() emu::sync_block(__LINE__)

template <class T>
T __shfl_down_sync(unsigned, T value, unsigned step) {
  static T lane_values[emu::MAX_THREADS];
  lane_values[threadIdx.x] = value;
  emu::sync_warp();
  if (threadIdx.x % 32 + step < 32) value = lane_values[threadIdx.x + step];
  emu::sync_warp();
  return value;
}

#include SOURCE

// Each argument is the address of an array's first element, or of a scalar.
template <class T>
struct Argument {
  static T read(void* address) { return *static_cast<T*>(address); }
  // Appends NumPy's type code, with * for an array: "*f4 ", "i8 ".
  static char* format_type(char* text) {
    return text + sprintf(text, "%c%zu ", T(0.5) ? 'f' : T(-1) < 0 ? 'i' : 'u', sizeof(T));
  }
};

template <class T>
struct Argument<T*> {
  static T* read(void* address) { return static_cast<T*>(address); }
  static char* format_type(char* text) {
    *text = '*';
    return Argument<T>::format_type(text + 1);
  }
};

template <class... A>
void format_types(void (*)(A...), char* text) {
  ((text = Argument<A>::format_type(text)), ...);
}

template <class... A>
void call_kernel(void (*kernel)(A...), void** arguments) {
  struct OrderedCall {  // braces evaluate from left to right
    OrderedCall(void (*kernel)(A...), A... values) { kernel(values...); }
  };
  OrderedCall{kernel, Argument<A>::read(*arguments++)...};
}

extern "C" const char* get_signature() {
  static char text[256];
  return format_types(KERNEL, text), text;
}

extern "C" void run_kernel(unsigned grid, unsigned block, void** arguments) {
  static void** current;
  current = arguments, gridDim.x = grid, blockDim.x = block;
  emu::kernel_body = [] { call_kernel(KERNEL, current); };
  emu::launch();
}

// Replays a launch from standard input, each argument in an allocation of exactly its size.
int main() {
  size_t header[3], size;
  static void* arguments[32];
  if (fread(header, 8, 3, stdin) != 3) return 2;
  for (size_t i = 0; i < header[2]; ++i) {
    if (fread(&size, 8, 1, stdin) != 1) return 2;
    if (fread(arguments[i] = malloc(size), 1, size, stdin) != size) return 2;
  }
  run_kernel(header[0], header[1], arguments);
}
