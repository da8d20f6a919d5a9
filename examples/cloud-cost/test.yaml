tests:
  a cent of rounding is allowed:
    timeline:
      - {at: 1h, insert: usage/1, row: {Name: Service A, Day: 2026-01-01, Cost: 0.104}}
      - {at: 2h, insert: usage/2, row: {Name: Service A, Day: 2026-01-01, Cost: 0.2}}
      - {at: 2h, insert: usage/3, row: {Name: Service A, Day: 2026-01-01, Cost: 7}}
      - {at: 3h, update: usage/3, row: {Name: Service B}}
      - at: 2d
        import: bill/january
        through: 2d
        rows:
          - {service: Service A, day: 2026-01-01, cost: 0.30}
          - {service: Service B, day: 2026-01-01, cost: 9.00}
      - expect:
          '["Service A","2026-01-01"]': ok
          '["Service B","2026-01-01"]': {verdict: case, difference: 2.00}
