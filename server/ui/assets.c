#include "server/ui/assets.h"

/* The paths start at the top of the tree. The compiler's dependency lists miss what the assembler
 * reads, so the Makefile names these files too. */
__asm__(".pushsection .rodata\n"
        ".global ASSET_PAGE\n"
        "ASSET_PAGE:\n"
        ".incbin \"server/ui/page.html\"\n"
        ".byte 0\n"
        ".global ASSET_OPENAPI\n"
        "ASSET_OPENAPI:\n"
        ".incbin \"docs/openapi.json\"\n"
        ".byte 0\n"
        ".popsection\n");
