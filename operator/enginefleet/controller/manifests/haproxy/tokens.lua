-- Tells a request's caller from its bearer token. The Secret has a key for each caller, with one token on each line.

local routes, secrets, streams = require("routes"), require("secrets"), require("streams")
local now = routes.now

-- `callers` holds, by name, each caller's number of tokens and the outcomes of its requests.
local tokens = { callers = {}, refused = 0, is_stuck = false }
local MOST_CALLERS, MOST_TOKENS, MOST_CHARACTERS = 1000, 100, 4096
local LIST_SECONDS = 20

-- Requests

-- Only a request can use HAProxy's hash functions, so the first one after a change hashes the tokens. Comparing
-- hashes keeps the time of a refusal from saying how much of a token was right.
local unhashed, by_hash = nil, {}

core.register_fetches("caller", function(txn)
  if unhashed then
    by_hash = {}
    for token, name in pairs(unhashed) do by_hash[txn.c:sha2(token, 256)] = name end
    unhashed = nil
  end
  local token = (txn.f:req_fhdr("authorization") or ""):match("^[Bb][Ee][Aa][Rr][Ee][Rr] +(%g+)$")
  local name = token and by_hash[txn.c:sha2(token, 256)]
  if not name then tokens.refused = tokens.refused + 1 end
  return name or ""
end)

function tokens.count(name, outcome)
  local caller = tokens.callers[name]
  if caller then caller.outcomes[outcome] = caller.outcomes[outcome] + 1 end
end

-- The Secret

-- Returns a value's tokens, and what is wrong with it. One bad line refuses them all, since the value is then some
-- other file, whose short lines anyone could guess. So could the end of a token that `base64` has wrapped.
local function tokens_in(value)
  local found, fault, previous = {}, nil, 0
  for line in value:gmatch("[^%s][^\r\n]*") do
    local token = line:match("^(%g+)%s*$")
    if not token then return {}, "has a line with a space or a character that is not ASCII" end
    if #token > MOST_CHARACTERS then return {}, ("has a line of over %d characters"):format(MOST_CHARACTERS) end
    if #found == MOST_TOKENS then return {}, ("has over %d tokens"):format(MOST_TOKENS) end
    if #token < 16 and (previous == 64 or previous == 76) then
      fault = "has a short line, which is ignored since it looks like the end of a wrapped token"
    else
      table.insert(found, token)
    end
    previous = #token
  end
  return found, #found == 0 and "is empty" or fault
end

-- Returns the callers by token, and the faults. Returns nothing if the kubelet has just deleted this version.
local function read_version(directory, names)
  if #names > MOST_CALLERS then return {}, { ("it has over %d keys"):format(MOST_CALLERS) } end
  local owners, faults = {}, {}
  table.sort(names)
  for _, name in ipairs(names) do
    local value = secrets.read(directory .. "/" .. name)
    if not value then return end
    local own, fault = tokens_in(value)
    for _, token in ipairs(own) do
      owners[token] = owners[token] or name
      if owners[token] ~= name then fault = "has a token that counts as the key " .. owners[token] .. "'s" end
    end
    if fault then table.insert(faults, ("the key %s %s"):format(name, fault)) end
  end
  return owners, faults
end

local function admit(owners)
  local earlier, callers = tokens.callers, {}
  for _, name in pairs(owners) do
    local outcomes = earlier[name] and earlier[name].outcomes or { ok = 0, client_error = 0, server_error = 0 }
    callers[name] = { tokens = (callers[name] and callers[name].tokens or 0) + 1, outcomes = outcomes }
  end
  tokens.callers, unhashed = callers, owners
  for name in pairs(earlier) do
    if not callers[name] then streams.end_those_of(name) end
  end
end

-- HAProxy may start a process only while it loads. This one exits when HAProxy does.
local lister, questions = io.popen(". /etc/router/list-keys.sh", "w"), 0

-- Returns the directory of the Secret's current version, and its keys.
local function list_keys()
  questions = questions + 1
  local question, deadline = ("question %d"):format(questions), now() + LIST_SECONDS
  local function ask() return lister and lister:write(question, "\n") and lister:flush() end
  while now() < deadline and ask() do
    core.msleep(50)
    local lines = {}
    for line in (secrets.read(os.getenv("SCRATCH") .. "/keys") or ""):gmatch("[^\n]+") do table.insert(lines, line) end
    if table.remove(lines) == question then return table.remove(lines, 1), lines end
  end
end

local version

secrets.follow("tokens", function()
  local directory, names = list_keys()
  tokens.is_stuck = not directory
  if not directory then -- a token may have been revoked meanwhile
    version = nil
    secrets.report("tokens", false, "missing", "the router cannot list its keys, for which its image needs /bin/sh")
    return admit({})
  end
  if directory == version then return end
  local owners, faults = read_version(directory, names)
  if not owners then return end
  admit(owners)
  version = directory
  if #names == 0 then
    secrets.report("tokens", false, "missing", "it does not exist, or has no keys")
  else
    local others = #faults > 1 and (", and %d more keys have faults"):format(#faults - 1) or ""
    secrets.report("tokens", next(owners) ~= nil, faults[1] and "malformed", faults[1] and faults[1] .. others)
  end
end)

return tokens
