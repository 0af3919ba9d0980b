-- Reads the routes, which the operator keeps in an annotation of this pod. `Routing.text` writes them.

local routes = { groups = {} }
local FORGOTTEN_SECONDS = 300
local BUCKETS_PER_DOUBLING = 8

function routes.now()
  local time = core.now()
  return time.sec + time.usec / 1e6
end

-- The bucket of a latency in a histogram, as `Latencies` reads it.
function routes.bucket_of(seconds)
  return math.ceil(math.log(math.max(seconds * 1e6, 1), 2) * BUCKETS_PER_DOUBLING)
end

local function no_answers()
  return { requests = 0, errors = 0, buckets = {} }
end

-- The pods of one release and GPU class. A group outlives the routes that name it, so that its counts go on.
local function group_of(release, class)
  local key = release .. " " .. class
  routes.groups[key] = routes.groups[key] or {
    release = release:gsub("^%-$", ""), class = class:gsub("^%-$", ""), pool = "main", weight = 1, limit = 32,
    outcomes = { ok = 0, client_error = 0, server_error = 0 }, buckets = {}, seconds = 0, timed = 0,
    recent = no_answers(),
  }
  return routes.groups[key]
end

routes.unknown = group_of("-", "-")
routes.current = { pods = {}, stateless = {}, releases = {}, names = {} }

local function parse(text)
  local parsed = { text = text, pods = {}, stateless = {}, releases = {}, names = {}, named = { [routes.unknown] = true } }
  for line in text:gmatch("[^\n]+") do
    local words = core.tokenize(line, " ", true)
    local kind, value = words[1], words[2]
    if kind == "group" then
      local group = group_of(value, words[3])
      group.pool, group.weight, group.limit = words[4], tonumber(words[5]), tonumber(words[6])
      parsed.named[group] = true
      for index = 7, #words do parsed.pods[words[index]] = group end
    elseif kind == "releases" then -- both a list and a set
      for index = 2, #words do parsed.releases[index - 1], parsed.releases[words[index]] = words[index], true end
    elseif kind == "pod" then
      parsed.names[value] = words[3]
    elseif kind == "stateless" then
      parsed.stateless[value:gsub("%%(%x%x)", function(hex) return string.char(tonumber(hex, 16)) end)] = true
    elseif kind == "load" then
      parsed.load = {
        window = tonumber(value), span = tonumber(words[3]), target = tonumber(words[4]), work = tonumber(words[5]),
        first_token = words[6] == "first_token",
      }
    elseif kind == "canary" then
      parsed.canary, parsed.canary_percent = line, tonumber(value)
    else
      parsed[kind] = value
    end
  end
  return parsed
end

-- Returns whether they have changed. The file is in memory, so reading it does not stall HAProxy.
function routes.reload()
  local file = io.open("/etc/router/routes")
  local text = file and file:read("a") or ""
  if file then file:close() end
  if text == "" or text == routes.current.text then return false end
  local earlier = routes.current
  routes.current = parse(text)
  for key, group in pairs(routes.groups) do
    -- A canary is judged by the requests since its share last changed.
    if routes.current.canary ~= earlier.canary then group.recent = no_answers() end
    group.dropped_at = not routes.current.named[group] and (group.dropped_at or routes.now()) or nil
    if group.dropped_at and routes.now() > group.dropped_at + FORGOTTEN_SECONDS then routes.groups[key] = nil end
  end
  return true
end

return routes
