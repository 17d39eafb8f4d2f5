/* Linked into a saved library, so that it finds its weights when TVM's runtime loads it directly.
 * A session reads them itself and does not call this. library.py describes the file, and puts
 * WEIGHTS, FOOTER_SIZE and MAGIC in front of this source. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <dlfcn.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <tvm/ffi/c_api.h>
#include <unistd.h>

/* For each weight: its offset, its type's code and bits, its rank, and its dims. Then -1. */
static int64_t table[] = {WEIGHTS, -1};
static TVMFFIAny tuple;

static int wrap(char* data, int64_t* row, TVMFFIAny* result) {
  DLManagedTensor* tensor = (DLManagedTensor*)calloc(1, sizeof(DLManagedTensor));
  tensor->dl_tensor.data = data + row[0];
  tensor->dl_tensor.device.device_type = kDLCPU;
  tensor->dl_tensor.dtype.code = (uint8_t)row[1];
  tensor->dl_tensor.dtype.bits = (uint8_t)row[2];
  tensor->dl_tensor.dtype.lanes = 1;
  tensor->dl_tensor.ndim = (int32_t)row[3];
  tensor->dl_tensor.shape = row + 4;
  tensor->deleter = (void (*)(DLManagedTensor*))free;
  result->type_index = kTVMFFITensor;
  return TVMFFITensorFromDLPack(tensor, 0, 0, (TVMFFIObjectHandle*)&result->v_obj);
}

static void make_tuple(char* data) {
  static TVMFFIAny tensors[sizeof(table) / sizeof(table[0]) / 4];
  TVMFFIByteArray name = {"ffi.Array", 9};
  TVMFFIObjectHandle make_array;
  int count = 0;
  for (int64_t* row = table; row[0] >= 0; row += 4 + row[3]) {
    if (wrap(data, row, &tensors[count++])) return;
  }
  if (TVMFFIFunctionGetGlobal(&name, &make_array)) return;
  TVMFFIFunctionCall(make_array, tensors, count, &tuple);
}

__attribute__((constructor)) static void map_weights(void) {
  Dl_info self;
  char footer[FOOTER_SIZE];
  int file = dladdr(table, &self) ? open(self.dli_fname, O_RDONLY) : -1;
  if (file < 0) return;
  off_t size = lseek(file, 0, SEEK_END);
  if (pread(file, footer, FOOTER_SIZE, size - FOOTER_SIZE) == FOOTER_SIZE &&
      !memcmp(footer + FOOTER_SIZE - strlen(MAGIC), MAGIC, strlen(MAGIC))) {
    char* whole = (char*)mmap(NULL, size, PROT_READ, MAP_PRIVATE, file, 0);
    uint64_t start;
    memcpy(&start, footer, sizeof(start));
    if (whole != MAP_FAILED) make_tuple(whole + start);
  }
  close(file);
}

#ifdef __cplusplus
extern "C"
#endif
int __tvm_ffi_relax_onnx_weights(void* self, const TVMFFIAny* args, int count, TVMFFIAny* result) {
  if (tuple.type_index == kTVMFFINone) {
    TVMFFIErrorSetRaisedFromCStr("RuntimeError", "the weights at the library's end are missing");
    return -1;
  }
  return TVMFFIAnyViewToOwnedAny(&tuple, result);
}
