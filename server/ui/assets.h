/* Files that are built into the binary. Each is UTF-8 text that ends at its NUL and lives for
 * ever, so any thread may read it. */
#ifndef GANNET_SERVER_UI_ASSETS_H
#define GANNET_SERVER_UI_ASSETS_H

extern const char ASSET_PAGE[];    /* server/ui/page.html */
extern const char ASSET_OPENAPI[]; /* docs/openapi.json */

#endif
