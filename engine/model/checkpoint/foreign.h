/* Recognises checkpoints that we do not read (PyTorch pickles, GGUF, ONNX, a bare adapter) by their
 * file names, so that the refusal says what was found and what to do. Any thread. */
#ifndef GANNET_ENGINE_MODEL_CHECKPOINT_FOREIGN_H
#define GANNET_ENGINE_MODEL_CHECKPOINT_FOREIGN_H

#include "base/folder.h"

/* Ends a message about a checkpoint whose weights are missing, when its files cannot be listed. */
extern const char FOREIGN_ADVICE[];

/* Fails if the files hold weights of another kind and none that we read. Otherwise it leaves
 * `error` alone. */
bool foreign_check(const struct file_names *files, struct error *error);
bool foreign_check_folder(const char *folder, struct error *error);
/* Says why a file cannot stand for a checkpoint's folder, and returns false. */
bool foreign_refuse_file(const char *path, struct error *error);

#endif
