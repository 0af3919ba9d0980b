-- Encodes JSON, of which Lua knows nothing.

local json = {}

-- The result is ASCII, so it is valid whatever the text holds. It is also a valid label value for Prometheus.
function json.quoted(text)
  return '"' .. text:gsub('[%c"\\\128-\255]', "?") .. '"'
end

-- Every table becomes an object.
function json.encode(value)
  if type(value) == "string" then return json.quoted(value) end
  if type(value) ~= "table" then return value == nil and "null" or tostring(value) end
  local entries = {}
  for key, part in pairs(value) do table.insert(entries, json.quoted(tostring(key)) .. ":" .. json.encode(part)) end
  return "{" .. table.concat(entries, ",") .. "}"
end

return json
