// Runs llama.cpp over one prompt: logits MODEL THREADS < int32 token ids > float32 logits
#include <llama.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

int main(int, char** arguments) {
  std::vector<llama_token> ids;
  for (llama_token id; std::fread(&id, sizeof id, 1, stdin);) ids.push_back(id);
  llama_backend_init();
  llama_model* model = llama_model_load_from_file(arguments[1], llama_model_default_params());
  if (!model) return 1;
  llama_context_params settings = llama_context_default_params();
  settings.n_ctx = settings.n_batch = ids.size();
  settings.n_threads = settings.n_threads_batch = std::atoi(arguments[2]);
  llama_context* context = llama_init_from_model(model, settings);

  std::vector<int8_t> wanted(ids.size(), 1);
  llama_batch batch = llama_batch_get_one(ids.data(), ids.size());
  batch.logits = wanted.data();
  if (!context || llama_decode(context, batch)) return 1;
  const size_t vocab_size = llama_vocab_n_tokens(llama_model_get_vocab(model));
  std::fwrite(llama_get_logits(context), sizeof(float), ids.size() * vocab_size, stdout);
}
