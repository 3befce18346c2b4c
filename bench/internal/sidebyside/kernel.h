#include <sys/uio.h>

// mapped has the latest mapping of the node at each of its first pages.
enum { MAPPED_PAGES = 16 };
extern struct iovec mapped[MAPPED_PAGES];
