-- Makes finished replies that a group has taken look as if that was long ago, so that they come again.
for _, receipt in ipairs(args.receipts) do
  -- It fails if the stream has expired meanwhile, and then nothing is left to give back.
  redis.pcall('XCLAIM', finished, args.group, CONSUMER, 0, receipt, 'TIME', 1, 'JUSTID')
end
