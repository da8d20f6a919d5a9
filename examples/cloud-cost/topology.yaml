# Services report their usage through the gate, and its cost is reconciled with the provider's bill.
teams:
  billing: {owns: [Service A]}
  finops: {}

gate:
  topics:
    usage.records:
      owner: row.Name
      team: finops
      fields:
        Name: {type: string}
        Timestamp: {type: int, optional: true, rule: row.Timestamp > 0}

sources:
  usage: {topic: usage.records, id: row.Id}
  bill:  {file: csv, columns: {cost: decimal}}

rules:
  billed:
    team: finops
    sides:
      usage: {key: [row.Name, row.Day]}
      bill:  {key: [row.service, row.day]}
    check: abs(sum(usage.Cost) - sum(bill.cost)) <= 0.01
    grace: 36h
