// For LD_PRELOAD. Gloo's threads lose the CPU for a while whenever they have woken a caller,
// as they now and then do on a busy machine.
#include <dlfcn.h>
#include <pthread.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

extern "C" int pthread_cond_broadcast(pthread_cond_t* condition) {
  static auto broadcast = (int (*)(pthread_cond_t*))dlsym(RTLD_NEXT, "pthread_cond_broadcast");
  int status = broadcast(condition);
  char name[16];
  prctl(PR_GET_NAME, name);
  if (strcmp(name, "pt_gloo_runloop") == 0) usleep(50'000);
  return status;
}
