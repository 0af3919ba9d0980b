-- What tokens.lua and tls.lua share: reading a mounted Secret, following it, and saying what is wrong with it.

-- A `SecretState` for each Secret that the model has.
local secrets = { states = {} }
local POLL_MILLISECONDS = 500

local was_usable = {}

-- Returns a key's text, or nil. An editor or PowerShell may have saved it with a byte order mark, or as UTF-16.
function secrets.read(path)
  local file = io.open(path, "rb")
  local text = file and file:read("a")
  if file then file:close() end
  if not text then return nil end
  local utf16 = text:match("^\255\254(.*)") or text:match("^\254\255(.*)")
  return ((utf16 and utf16:gsub("\0", "") or text):gsub("\239\187\191", ""))
end

function secrets.report(kind, usable, problem, detail)
  if detail and detail ~= secrets.states[kind].detail then core.Warning(("the %s Secret: %s"):format(kind, detail)) end
  secrets.states[kind] = { usable = usable, problem = problem, detail = detail }
  was_usable[kind] = was_usable[kind] or usable
end

-- A router whose Secret never worked must not take the place of one whose Secret does.
function secrets.have_worked()
  for kind in pairs(secrets.states) do
    if not was_usable[kind] then return false end
  end
  return true
end

function secrets.follow(kind, step)
  secrets.states[kind] = { usable = false }
  core.register_task(function()
    while true do
      local went_well, fault = pcall(step)
      if not went_well then core.Alert(("Lua cannot follow the %s Secret: %s"):format(kind, tostring(fault))) end
      core.msleep(POLL_MILLISECONDS)
    end
  end)
end

return secrets
