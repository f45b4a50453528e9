#include "tests/support/tiny_tokenizer.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/memory.h"

/* Single quotes stand for double ones. */
static const char SECTIONS[] =
    "{'added_tokens':[{'content':'<s>','special':true},{'content':'</s>','special':true},"
    "{'content':'<t>','normalized':false,'rstrip':true}],"
    "'normalizer':{'type':'NFC'},"
    "'pre_tokenizer':{'type':'Metaspace','replacement':'▁','prepend_scheme':'first'},"
    "'post_processor':{'type':'TemplateProcessing','special_tokens':{'<s>':{'ids':[256]}},"
    "'single':[{'SpecialToken':{'id':'<s>'}},{'Sequence':{'id':'A'}}]},"
    "'decoder':{'type':'Sequence','decoders':["
    "{'type':'Replace','pattern':{'String':'▁'},'content':' '},{'type':'ByteFallback'},"
    "{'type':'Fuse'},{'type':'Strip','content':' ','start':1,'stop':0}]},"
    "'model':{'type':'BPE','byte_fallback':true,'merges':['o n',['▁','on']],'vocab':{"
    "'<s>':256,'</s>':257,'▁':258,'o':259,'n':260,'on':261,'▁on':262,'ab':263,'cd':264,'ef':265";

void tiny_tokenizer_json(struct buffer *out) {
    for (const char *at = SECTIONS; *at; at++) {
        buffer_append(out, *at == '\'' ? "\"" : at, 1);
    }
    for (int byte = 0; byte <= UINT8_MAX; byte++) {
        buffer_format(out, ",\"<0x%02X>\":%d", byte, byte);
    }
    buffer_append_text(out, "}}}");
}

struct tokenizer *tokenizer_from_bytes(const char *json, size_t n_bytes, struct error *error) {
    char folder[] = "/tmp/gannet-tokenizer-XXXXXX";
    REQUIRE(mkdtemp(folder));
    char *path = memory_format("%s/tokenizer.json", folder);
    FILE *file = fopen(path, "wb");
    REQUIRE(file);
    REQUIRE(fwrite(json, 1, n_bytes, file) == n_bytes);
    REQUIRE(fclose(file) == 0);
    struct tokenizer *tokenizer = tokenizer_open(folder, error);
    unlink(path);
    rmdir(folder);
    free(path);
    return tokenizer;
}

struct tokenizer *tiny_tokenizer_open(void) {
    struct buffer json = {0};
    struct error error;
    tiny_tokenizer_json(&json);
    struct tokenizer *tokenizer = tokenizer_from_bytes(json.data, json.length, &error);
    REQUIRE(tokenizer);
    buffer_free(&json);
    return tokenizer;
}
