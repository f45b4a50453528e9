-- Has wrk send /generate requests whose prompts and lengths all differ, and count the replies other
-- than 200. A reply comes only when its last token is made, so wrk's time-out of 2 s must be raised:
--
--   wrk -t2 -c256 -d30s --timeout 10s -s bench/generate.lua http://127.0.0.1:8080/generate
--
-- Prompts have 10 to 200 words and ask for 16 to 128 tokens. Two numbers after the URL replace the
-- 200 and the 128. The last line of the output is JSON.

local WORDS = {
  "a", "gannet", "folds", "its", "wings", "and", "dives", "into", "the", "cold", "sea", "where",
  "herring", "turn", "under", "grey", "cliffs", "while", "wind", "lifts", "spray", "over", "nests",
}
local threads = {}
local most_words, most_tokens

function setup(thread)
  table.insert(threads, thread)
  -- A second run with the same prompts would find them in the prefix cache.
  thread:set("seed", os.time() % 1000000 * 1000 + #threads)
end

function init(arguments)
  math.randomseed(seed)
  most_words = tonumber(arguments[1] or 200)
  most_tokens = tonumber(arguments[2] or 128)
  not_200 = 0
end

function request()
  local words = { math.random(1000000) } -- keeps the prompts' starts apart
  for i = 2, math.random(math.min(10, most_words), most_words) do
    words[i] = WORDS[math.random(#WORDS)]
  end
  local body = string.format('{"inputs": "%s", "parameters": {"max_new_tokens": %d}}',
    table.concat(words, " "), math.random(math.min(16, most_tokens), most_tokens))
  return wrk.format("POST", nil, { ["Content-Type"] = "application/json" }, body)
end

function response(status)
  if status ~= 200 then
    not_200 = not_200 + 1
  end
end

function done(summary, latency)
  local total = 0
  for _, thread in ipairs(threads) do
    total = total + thread:get("not_200")
  end
  local errors = summary.errors
  print(string.format('{"replies": %d, "replies_per_s": %.1f, "not_200": %d, "timeouts": %d, '
    .. '"socket_errors": %d, "reply_ms": {"p50": %.3f, "p99": %.3f, "max": %.3f}}',
    summary.requests, summary.requests / summary.duration * 1e6, total, errors.timeout,
    errors.connect + errors.read + errors.write,
    latency:percentile(50) / 1e3, latency:percentile(99) / 1e3, latency.max / 1e3))
end
